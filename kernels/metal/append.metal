// Attention that first rotates a step's queries and keys, and adds its keys and values to a page.
//
// A kernel cannot change the cache, which is an input. So the cache's latest slots lie in a page,
// which is short enough to be written anew at every step. Metal promises no order between
// threadgroups, so none reads the new page: each rotates the step's keys for itself.
#include "attention.h"
#include "rotation.h"

namespace autotune {

constant constexpr int STAGED_ITEMS = QUERY_ITEMS + MOST_ROWS * HEAD_SIZE;
// A row of the page is a key and then its value.
constant constexpr int PAGE_WIDTH = HEAD_SIZE + VALUE_SIZE;

// The inputs that the problem lacks are left unset. Offsets run along their first axis, and the
// frequencies and the norms' weights along their second.
struct Inputs {
  Call call;
  Strided<T> new_keys;
  Strided<T> new_values;
  Strided<T> page;
  Strided<int> offsets;
  Strided<float> freqs;
  Strided<T> query_norm;
  Strided<T> key_norm;
  device T* new_page;
  int page_rows;
};

struct StagedQuery {
  threadgroup T* staged;
  int row;
};

METAL_FUNC void put(StagedQuery query, int item, T value) {
  query.staged[query_index(query.row, item)] = value;
}

// The step's keys, from one of them on.
struct StagedKeys {
  threadgroup T* first;
};

METAL_FUNC void put(StagedKeys keys, int item, T value) {
  keys.first[item] = value;
}

template <typename U>
METAL_FUNC void read_run(thread U* elements, StagedKeys keys, int row, int first) {
  UNROLLED for (int i = 0; i < RUN; i++) {
    const T stored = keys.first[row * HEAD_SIZE + first + i];
    elements[i] = static_cast<U>(stored);
  }
}

// One head's keys or values. From slot `first` on come the page's `kept` rows, and then the step's,
// which make `used` in all.
template <typename Step>
struct Paged {
  Head cache;
  Head page;
  Step added;
  int first;
  int kept;
  int used;
};

template <typename U, typename Step>
METAL_FUNC void read_run(thread U* elements, Paged<Step> source, int slot, int first) {
  const int row = slot - source.first;
  if (row < 0 || row >= source.used) {
    read_run(elements, source.cache, slot, first);
  } else if (row < source.kept) {
    read_run(elements, source.page, row, first);
  } else {
    read_run(elements, source.added, row - source.kept, first);
  }
}

// A tile that wraps around a ring is taken to meet the page.
METAL_FUNC bool in_cache(Paged<StagedKeys> source, Span span, int first) {
  const int slot = slot_of(span, first), end = slot + TILE;
  return end <= span.slots && (end <= source.first || slot >= source.first + source.used);
}

// An absent input has no strides to read.
template <bool PRESENT, typename U>
METAL_FUNC Line<U> only_line(Strided<U> given) {
  Line<U> line = {given.first, 0};
  if (PRESENT) {
    line.step = given.steps[1];
  }
  return line;
}

// A simdgroup takes one query or key at a time.
METAL_FUNC void stage_step(
    const thread Inputs& inputs, const thread Team& team, threadgroup T* staged) {
  const int rows = inputs.call.rows;
  const int offset = DIMS > 0 ? inputs.offsets.first[team.batch * inputs.offsets.steps[0]] : 0;
  const Line<float> freqs = only_line<(DIMS > 0)>(inputs.freqs);
  for (int row = team.simd; row < team.count; row += SIMDGROUPS) {
    const int head = (team.first_row + row) / rows, token = (team.first_row + row) % rows;
    const StagedQuery out = {staged, row};
    const Line<T> query = line_of(inputs.call.queries, team.batch, head, token);
    rotate_head(out, query, only_line<NORM>(inputs.query_norm), freqs, offset + token, team.lane);
  }
  // The last simdgroups have had the fewest queries.
  for (int token = SIMDGROUPS - 1 - team.simd; token < rows; token += SIMDGROUPS) {
    const StagedKeys out = {staged + (QUERY_ITEMS + token * HEAD_SIZE)};
    const Line<T> key = line_of(inputs.new_keys, team.batch, team.head, token);
    rotate_head(out, key, only_line<NORM>(inputs.key_norm), freqs, offset + token, team.lane);
  }
}

// The threadgroups of a KV head divide its page between them. Rows that are not in use are copied
// too, as stock does, because a winner's first use compares whole outputs with stock's.
METAL_FUNC void write_page(
    const thread Inputs& inputs, const thread Team& team, Paged<StagedKeys> keys,
    Paged<Head> values) {
  const int items = inputs.page_rows * PAGE_WIDTH;
  device T* page = inputs.new_page + (long(team.batch) * KV_HEADS + team.head) * items;
  const int worker = team.rank * THREADS + 32 * team.simd + team.lane;
  for (int start = worker * RUN; start < items; start += team.peers * THREADS * RUN) {
    const int row = start / PAGE_WIDTH, item = start % PAGE_WIDTH;
    T run[RUN];
    if (row < keys.kept || row >= keys.used) {
      read_run(run, keys.page, row, item);
    } else if (item < HEAD_SIZE) {
      read_run(run, keys.added, row - keys.kept, item);
    } else {
      read_run(run, values.added, row - keys.kept, item - HEAD_SIZE);
    }
    UNROLLED for (int i = 0; i < RUN; i += 4) {
      vec<T, 4> four;
      UNROLLED for (int j = 0; j < 4; j++) {
        four[j] = run[i + j];
      }
      *(device vec<T, 4>*)(page + start + i) = four;
    }
  }
}

METAL_FUNC void compute(
    const thread Inputs& inputs, Team team, threadgroup T* staged, threadgroup float* scores,
    threadgroup float* factors) {
  const thread Call& call = inputs.call;
  const int batch = team.batch, head = team.head;
  const int first = read_bound(call, batch, 3, call.slots);
  const int kept = read_bound(call, batch, 4, inputs.page_rows - call.rows);
  const Head page_keys = rows_of<WIDEST>(inputs.page, batch, head);
  Head page_values = page_keys;
  page_values.first += HEAD_SIZE * page_keys.step;
  const StagedKeys new_keys = {staged + QUERY_ITEMS};
  const Head new_values = rows_of<WIDEST>(inputs.new_values, batch, head);
  const Paged<StagedKeys> keys = {
      head_of(call.keys, batch, head), page_keys, new_keys, first, kept, kept + call.rows};
  const Paged<Head> values = {
      head_of(call.values, batch, head), page_values, new_values, first, kept, kept + call.rows};

  stage_step(inputs, team, staged);
  // Its barriers also order the staged keys before the page is written.
  attend(call, team, keys, values, staged, scores, factors);
  write_page(inputs, team, keys, values);
}

} // namespace autotune
