// Attention that first rotates a step's queries and keys, and adds its keys and values to a page.
//
// A kernel cannot change the cache, which is an input. So the cache's latest slots lie in a page,
// which is short enough to be written anew at every step. Each of its rows is a key and its value.
#include "append_rotation.cuh"
#include "rope_norms.cuh"

constexpr int KEY_BYTES = 2 * HEAD_SIZE, VALUE_BYTES = 2 * VALUE_SIZE;
constexpr int PAGE_PITCH = KEY_BYTES + VALUE_BYTES;

// Set for each of the step's arrays that has its tokens before its heads.
enum Order { QUERY_TOKENS = 1, KEY_TOKENS = 2, VALUE_TOKENS = 4 };

// One sequence's part of the step's queries, keys or values.
struct Projection {
  const char* first;
  int head_step, row_step;

  DEVICE Projection(const char* all, const Team& team, int heads, int bytes, bool tokens_first)
      : first(all + Offset(team.batch) * (heads * team.rows * bytes)),
        head_step(tokens_first ? bytes : team.rows * bytes),
        row_step(tokens_first ? heads * bytes : bytes) {}

  DEVICE const char* at(int head, int row) const {
    return first + (head * head_step + row * row_step);
  }
};

// One KV head. The page holds `kept` slots from `page_slot` on, and the step's rows come next.
// In shared memory the step's keys follow the queries, and then come its values.
struct PagedCache {
  static constexpr int BYTES = QUERY_BYTES + MOST_ROWS * (KEY_PITCH + VALUE_PITCH);
  Team team;
  const char *keys, *values, *page;
  char* new_page;
  bool aligned;
  int page_slot, kept;
  Rotation rotation;
  HeadNorm query_norm, key_norm;

  static DEVICE char* new_key(int token) {
    return shared_memory() + QUERY_BYTES + token * KEY_PITCH;
  }

  static DEVICE char* new_value(int token) { return new_key(MOST_ROWS) + token * VALUE_PITCH; }

  DEVICE void fetch(char* tile, const Span& span, int first) const {
    char* value_tile = tile + TILE * KEY_PITCH;
    each_row<TILE>(span.rows_read(first), aligned, [&](int i, bool whole) {
      // A slot before the page's first gives a huge row.
      const unsigned slot = span.slot(first + i), row = slot - page_slot;
      const bool present = first + i < span.end;
      if (present && row - kept < team.rows) return;
      const char* paged = page + row * PAGE_PITCH;
      const char* key = row < kept ? paged : keys + Offset(slot) * KEY_BYTES;
      const char* value = row < kept ? paged + KEY_BYTES : values + Offset(slot) * VALUE_BYTES;
      copy_row<HEAD_SIZE>(tile_row<HEAD_SIZE>(tile, i), key, present, whole);
      copy_row<VALUE_SIZE>(tile_row<VALUE_SIZE>(value_tile, i), value, present, whole);
    });
  }

  // Fills the rows that `fetch` left out.
  DEVICE void land(char* tile, const Span& span, int first) const {
    char* value_tile = tile + TILE * KEY_PITCH;
    each_row(team.rows, [&](int token) {
      const int slot = page_slot + kept + token;
      const unsigned i = span.position(slot) - first;
      if (slot >= span.capacity || i >= min(TILE, span.end - first)) return;
      move_row<padded(HEAD_SIZE)>(tile_row<HEAD_SIZE>(tile, i), new_key(token));
      move_row<padded(VALUE_SIZE)>(tile_row<VALUE_SIZE>(value_tile, i), new_value(token));
    });
  }

  DEVICE void prepare() const {
    if constexpr (WITH_VALUE_NORM) {
      // The last warps have the fewest rows to rotate.
#pragma unroll 1
      for (int token = (THREADS - 1 - threadIdx.x) / 32; token < team.rows; token += THREADS / 32)
        normalize_value(new_value(token));
    }
    if constexpr (DIMS > 0) {
#pragma unroll 1
      for (int row = threadIdx.x / 32; row < team.own_rows + team.rows; row += THREADS / 32) {
        const int key = row - team.own_rows;
        char* at = key < 0 ? shared_memory() + row * KEY_PITCH : new_key(key);
        HeadNorm norm = query_norm;
        if (key >= 0) norm = key_norm;
        rotation.apply(at, key < 0 ? team.token(row) : key, norm);
      }
    }
    if constexpr (DIMS > 0 || WITH_VALUE_NORM) __syncthreads();
    if (team.first_row == 0) write_page();
  }

  // The last splits do this. They have the fewest keys, and in a short context none.
  DEVICE void write_page() const {
    constexpr int IN_FLIGHT = 4, APART = 16 * THREADS, SHARE = IN_FLIGHT * APART;
    const int from_last = gridDim.y - 1 - blockIdx.y, bytes = kept * PAGE_PITCH;
#pragma unroll 1
    for (int at = from_last * SHARE + 16 * threadIdx.x; at < bytes; at += gridDim.y * SHARE) {
      Words<16> pieces[IN_FLIGHT];
      if (aligned) {
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) {
          pieces[i] = load<16, 16>(page + at + i * APART, bytes - at - i * APART);
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) {
          if (at + i * APART < bytes) store_piece(new_page + at + i * APART, pieces[i]);
        }
      } else {
#pragma unroll 1
        for (int byte = at; byte < min(bytes, at + SHARE); byte += APART) {
          store_piece(new_page + byte, gather_piece<2>(page + byte, 2));
        }
      }
    }
    each_row(from_last == 0 ? team.rows : 0, [&](int token) {
      move_row<HEAD_SIZE>(new_page + bytes + token * PAGE_PITCH, new_key(token));
      move_row<VALUE_SIZE>(new_page + bytes + token * PAGE_PITCH + KEY_BYTES, new_value(token));
    });
  }
};

// The host pays for each input at every step, so absent ones are left out.
#if WITH_SINKS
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

template <class... Pointers>
DEVICE bool all_aligned(Pointers... pointers) {
  return (reinterpret_cast<unsigned long long>(pointers) | ...) % 16 == 0;
}

// `offset_step` is 1 where each sequence has an offset of its own, and otherwise 0. Those that end
// in `_at` are the bytes at which a piece starts in its buffer.
KERNEL(THREADS)
KERNEL_NAME(const char* q, const char* new_k, const char* new_v, const char* k, const char* v,
            const char* page, const int* bounds, SINKS_INPUT ROTATION_INPUTS NORM_INPUTS
            Element* out, char* new_page, int rows, int team_bits, int capacity,
            float scale, int window, int flags, int page_rows, int order, int offset_step,
            int q_at, int k_at, int v_at, int parts_at) {
  q += q_at, new_k += k_at, new_v += v_at;
  float* const parts = reinterpret_cast<float*>(reinterpret_cast<char*>(out) + parts_at);
  const Team team(rows, team_bits);
  const int batch = team.batch, head = team.head;
  bounds += flags & OWN_BOUNDS ? 5 * batch : 0;
  const Span span = read_span(bounds, capacity);
  const int page_slot = read_int(bounds + 3), kept = read_int(bounds + 4);
  const Rotation rotation(offsets + batch * offset_step * (DIMS > 0), freqs);
  const HeadNorm norms[2] = {HeadNorm(query_norm), HeadNorm(key_norm)};

  const Offset own_head = batch * KV_HEADS + head, in_page = own_head * page_rows * PAGE_PITCH;
  k += own_head * capacity * KEY_BYTES, v += own_head * capacity * VALUE_BYTES;
  const bool aligned = all_aligned(q, new_k, new_v, k, v, page);
  const Projection queries(q, team, HEADS, KEY_BYTES, order & QUERY_TOKENS);
  const Projection keys(new_k, team, KV_HEADS, KEY_BYTES, order & KEY_TOKENS);
  const Projection values(new_v, team, KV_HEADS, VALUE_BYTES, order & VALUE_TOKENS);
  each_row<BLOCK_ROWS + MOST_ROWS>(BLOCK_ROWS + team.rows, aligned, [&](int i, bool whole) {
    const int token = i - BLOCK_ROWS;
    const bool query = token < 0, present = !query || i < team.own_rows;
    const char* from = query ? queries.at(team.query_head(i), team.token(i)) : keys.at(head, token);
    copy_row<HEAD_SIZE>(shared_memory() + i * KEY_PITCH, from, present, whole);
    if (query) return;
    copy_row<VALUE_SIZE>(PagedCache::new_value(token), values.at(head, token), true, whole);
  });

  // Whatever the bounds hold, nothing outside the page is read or written.
  PagedCache source = {team, k, v, page + in_page, new_page + in_page, aligned,
                       max(0, min(page_slot, capacity)), max(0, min(kept, page_rows - team.rows)),
                       rotation, norms[0], norms[1]};
  attend(source, team, {span, sinks, out, parts, scale, window, flags, {}});
}
