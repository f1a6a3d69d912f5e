// Attention over a cache that already holds every key.
#include "attention.cuh"

struct WholeCache {
  static constexpr int BYTES = QUERY_BYTES;
  Cache<HEAD_SIZE> keys;
  Cache<VALUE_SIZE> values;

  DEVICE void fetch(char* tile, const Span& span, int first) {
    keys.fetch(tile, span, first);
    values.fetch(tile + TILE * KEY_PITCH, span, first);
  }

  // Packed tiles wait in registers, and the next is asked for as soon as those are free.
  DEVICE void land(char* tile, const Span& span, int first) {
    if constexpr (QUANTIZED) {
      const int next = first + TILE;
      keys.land(tile);
      if (next < span.end) keys.fetch(tile, span, next);
      values.land(tile + TILE * KEY_PITCH);
      if (next < span.end) values.fetch(tile, span, next);
    }
  }

  DEVICE void prepare() const {}
};

// An absent input is stood in for by any other. Views have no bounds, and whole buffers do.
KERNEL(THREADS)
KERNEL_NAME(const char* q, CACHE_INPUTS(k), CACHE_INPUTS(v), const char* mask,
            const Element* sinks, const int* bounds, Element* out, float* parts, int rows,
            int team_bits, int capacity, float scale, int window, int flags, int mask_batch,
            int mask_head, int mask_row, int mask_key) {
  const Team team(rows, team_bits);
  const int batch = team.batch, head = team.head;
  bounds += flags & OWN_BOUNDS ? 3 * batch : 0;
  const Span span = STRIDED ? Span{0, capacity, 0, capacity} : read_span(bounds, capacity);
  each_row<BLOCK_ROWS>(BLOCK_ROWS, is_aligned(q), [&](int own, bool whole) {
    const Offset row = (batch * HEADS + team.query_head(own)) * team.rows + team.token(own);
    copy_row<HEAD_SIZE>(shared_memory() + own * KEY_PITCH, q + row * HEAD_SIZE * 2,
                        own < team.own_rows, whole);
  });
  WholeCache source = {CACHE_OF(k, HEAD_SIZE), CACHE_OF(v, VALUE_SIZE)};
  const Mask added = {mask, mask_batch, mask_head, mask_row, mask_key};
  attend(source, team, {span, sinks, out, parts, scale, window, flags, added});
}
