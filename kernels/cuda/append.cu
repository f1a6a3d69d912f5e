// Attention that first rotates a step's queries and keys, and adds its keys and values to a page.
//
// A kernel cannot change the cache, which is an input. So the cache's latest slots lie in a page,
// which is short enough to be written anew at every step. Each of its rows is a key and its value.
#include "append_rotation.cuh"

constexpr int KEY_BYTES = 2 * HEAD_SIZE, VALUE_BYTES = 2 * VALUE_SIZE;
constexpr int PAGE_PITCH = KEY_BYTES + VALUE_BYTES;

// Set for each of the step's arrays that has its tokens before its heads.
enum Order { QUERY_TOKENS = 1, KEY_TOKENS = 2, VALUE_TOKENS = 4 };

// One sequence's part of the step's queries, keys or values.
struct Projection {
  const char* first;
  int head_step, row_step;

  DEVICE Projection(const char* all, int batch, int heads, int rows, int bytes, bool tokens_first)
      : first(all + Offset(batch) * heads * rows * bytes),
        head_step(tokens_first ? bytes : rows * bytes),
        row_step(tokens_first ? heads * bytes : bytes) {}

  DEVICE const char* at(int head, int row) const {
    return first + Offset(head) * head_step + Offset(row) * row_step;
  }
};

// Gives `visit` each of this thread's 16-byte pieces, in `count` rows of shared memory.
template <int WIDTH, class Visit>
DEVICE void each_piece(int count, Visit visit) {
  constexpr unsigned PIECES = 2 * cdiv(WIDTH, 16);
#pragma unroll 2
  for (unsigned index = threadIdx.x; index < count * PIECES; index += THREADS) {
    visit(int(index / PIECES), int(index % PIECES * 16));
  }
}

DEVICE Words<16> read_piece(const char* from) {
  return is_aligned(from) ? load<16, 16>(from, 16) : gather_piece<2>(from, 2);
}

// Starts copying rows from wherever `find` says that each lies. A null row becomes zeros.
template <int WIDTH, class Find>
DEVICE void gather_rows(char* to, int count, Find find) {
  each_piece<WIDTH>(count, [&](int row, int byte) {
    const char* from = find(row);
    char* place = to + row * row_pitch(WIDTH) + byte;
    if (!from || byte >= 2 * WIDTH) {
      store_piece(place, {});
    } else if (is_aligned(from)) {
      copy_async<16>(place, from + byte, true);
    } else {
      store_piece(place, gather_piece<2>(from + byte, 2));
    }
  });
}

// One KV head. The page holds `kept` slots from `page_slot` on, and the step's rows come next.
struct PagedCache {
  static constexpr int BYTES = QUERY_BYTES + MOST_ROWS * KEY_PITCH;
  Team team;
  Rows keys, values;
  const char* page;
  char* new_page;
  int page_slot, kept;
  Projection new_values;
  Rotation rotation;
  HeadNorm query_norm, key_norm;

  static DEVICE char* new_keys() { return shared_memory() + QUERY_BYTES; }

  DEVICE bool misses_the_page(const Span& span, int first) const {
    const int slot = span.slot(first), end = slot + TILE;
    return end <= span.capacity && (end <= page_slot || slot >= page_slot + kept + team.rows);
  }

  // A slot before the page's first gives a huge row.
  DEVICE unsigned page_row(const Span& span, int position) const {
    return span.slot(position) - page_slot;
  }

  DEVICE void fetch(char* tile, const Span& span, int first) const {
    char* value_tile = tile + TILE * KEY_PITCH;
    if (misses_the_page(span, first)) {
      copy_rows<TILE, HEAD_SIZE>(tile, keys, span, first);
      copy_rows<TILE, VALUE_SIZE>(value_tile, values, span, first);
      return;
    }
    // A warp with no key before the span's end reads nothing.
    const int count = min(TILE, WARP_KEYS * cdiv(span.end - first, WARP_KEYS));
    gather_rows<HEAD_SIZE>(tile, count, [&](int i) -> const char* {
      const unsigned row = page_row(span, first + i);
      if (first + i >= span.end || row - kept < unsigned(team.rows)) return nullptr;
      return row < kept ? page + row * PAGE_PITCH : keys.first + span.slot(first + i) * keys.pitch;
    });
    gather_rows<VALUE_SIZE>(value_tile, count, [&](int i) -> const char* {
      const unsigned row = page_row(span, first + i);
      if (first + i >= span.end) return nullptr;
      if (row - kept < unsigned(team.rows)) return new_values.at(team.head, row - kept);
      if (row < kept) return page + row * PAGE_PITCH + KEY_BYTES;
      return values.first + span.slot(first + i) * values.pitch;
    });
  }

  // A thread fills the very pieces that it left as zeros, so no barrier need come between.
  DEVICE void land(char* tile, const Span& span, int first) const {
    if (misses_the_page(span, first)) return;
    each_piece<HEAD_SIZE>(min(TILE, span.end - first), [&](int i, int byte) {
      const unsigned row = page_row(span, first + i) - kept;
      if (row >= unsigned(team.rows)) return;
      *reinterpret_cast<uint4*>(tile + i * KEY_PITCH + byte) =
          *reinterpret_cast<const uint4*>(new_keys() + row * KEY_PITCH + byte);
    });
  }

  // The last split has the fewest keys, and in a short context none.
  DEVICE bool has_chores() const { return team.first_row == 0 && blockIdx.y == gridDim.y - 1; }

  DEVICE void prepare() const {
    if constexpr (DIMS > 0) {
#pragma unroll 1
      for (int row = threadIdx.x / 32; row < team.own_rows + team.rows; row += THREADS / 32) {
        const int key = row - team.own_rows;
        char* at = key < 0 ? shared_memory() + row * KEY_PITCH : new_keys() + key * KEY_PITCH;
        const int step = key < 0 ? (team.first_row + row) % team.rows : key;
        HeadNorm norm = query_norm;
        if (key >= 0) norm = key_norm;
        rotation.apply(at, step, norm);
      }
      __syncthreads();
    }
    if (has_chores()) write_page();
  }

  DEVICE void write_page() const {
#pragma unroll 4
    for (int byte = 16 * threadIdx.x; byte < kept * PAGE_PITCH; byte += 16 * THREADS) {
      store_piece(new_page + byte, read_piece(page + byte));
    }
    for (int byte = 16 * threadIdx.x; byte < team.rows * PAGE_PITCH; byte += 16 * THREADS) {
      const int row = byte / PAGE_PITCH, within = byte % PAGE_PITCH;
      char* to = new_page + kept * PAGE_PITCH + byte;
      if (within < KEY_BYTES) {
        *reinterpret_cast<uint4*>(to) =
            *reinterpret_cast<const uint4*>(new_keys() + row * KEY_PITCH + within);
      } else {
        store_piece(to, read_piece(new_values.at(team.head, row) + within - KEY_BYTES));
      }
    }
  }
};

// The host pays for each input at every step, so absent ones are left out.
#if WITH_SINKS_INPUT
#define SINKS_INPUT const Element *sinks,
#else
#define SINKS_INPUT
constexpr Element* sinks = nullptr;
#endif
#if DIMS
#define ROTATION_INPUTS const int *offsets, const float *freqs,
#else
#define ROTATION_INPUTS
constexpr int* offsets = nullptr;
constexpr float* freqs = nullptr;
#endif
#if WITH_NORM
#define NORM_INPUTS const Element *query_norm, const Element *key_norm,
#else
#define NORM_INPUTS
constexpr Element *query_norm = nullptr, *key_norm = nullptr;
#endif

// `offset_step` is 1 where each sequence has an offset of its own, and otherwise 0.
KERNEL(THREADS)
KERNEL_NAME(const char* q, const char* new_k, const char* new_v, const char* k, const char* v,
            const char* page, const int* bounds, SINKS_INPUT ROTATION_INPUTS NORM_INPUTS
            Element* out, float* parts, char* new_page, int heads, int kv_heads, int rows,
            int capacity, float scale, int window, int flags, int page_rows, int order,
            int offset_step) {
  const Team team(heads, kv_heads, rows);
  const int batch = team.batch, head = team.head;
  bounds += flags & OWN_BOUNDS ? 5 * batch : 0;
  const int page_slot = read_int(bounds + 3), kept = read_int(bounds + 4);
  const Rotation rotation(offsets + batch * offset_step * (DIMS > 0), freqs);
  const HeadNorm norms[2] = {HeadNorm(query_norm), HeadNorm(key_norm)};

  const Projection queries(q, batch, heads, rows, KEY_BYTES, order & QUERY_TOKENS);
  const Projection keys(new_k, batch, kv_heads, rows, KEY_BYTES, order & KEY_TOKENS);
  gather_rows<HEAD_SIZE>(shared_memory(), BLOCK_ROWS, [&](int i) {
    const int row = team.first_row + i;
    return i < team.own_rows ? queries.at(head * (heads / kv_heads) + row / rows, row % rows)
                             : nullptr;
  });
  gather_rows<HEAD_SIZE>(PagedCache::new_keys(), rows, [&](int i) { return keys.at(head, i); });

  // Whatever the bounds hold, nothing outside the page is read or written.
  const Offset in_page = (Offset(batch) * kv_heads + head) * page_rows * PAGE_PITCH;
  PagedCache source = {
      team, ROWS_OF(k, HEAD_SIZE, 2), ROWS_OF(v, VALUE_SIZE, 2), page + in_page, new_page + in_page,
      max(0, min(page_slot, capacity)), max(0, min(kept, page_rows - rows)),
      Projection(new_v, batch, kv_heads, rows, VALUE_BYTES, order & VALUE_TOKENS),
      rotation, norms[0], norms[1]};
  attend(source, team, {sinks, bounds, out, parts, capacity, scale, window, flags, {}});
}
