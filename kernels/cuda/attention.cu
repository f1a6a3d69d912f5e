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

  DEVICE void land(char* tile, const Span&, int) const {
    keys.land(tile), values.land(tile + TILE * KEY_PITCH);
  }

  DEVICE void prepare() const {}

  DEVICE bool has_chores() const { return false; }
};

// An absent input is stood in for by any other.
KERNEL(THREADS)
KERNEL_NAME(const char* q, CACHE_INPUTS(k), CACHE_INPUTS(v), const char* mask,
            const Element* sinks, const int* bounds, Element* out, float* parts, int heads,
            int kv_heads, int rows, int capacity, float scale, int window, int flags, int mask_kind,
            int mask_batch, int mask_head, int mask_row, int mask_key) {
  const Team team(heads, kv_heads, rows);
  const int batch = team.batch, head = team.head;
  const Rows queries = {q + Offset(team.first_query) * HEAD_SIZE * 2, HEAD_SIZE * 2, 2};
  copy_rows<BLOCK_ROWS, HEAD_SIZE>(shared_memory(), queries, {0, team.own_rows, 0, BLOCK_ROWS}, 0);
  WholeCache source = {CACHE_OF(k, HEAD_SIZE), CACHE_OF(v, VALUE_SIZE)};
  bounds += flags & OWN_BOUNDS ? 3 * batch : 0;
  const Mask added = {mask, mask_kind, mask_batch, mask_head, mask_row, mask_key};
  attend(source, team, {sinks, bounds, out, parts, capacity, scale, window, flags, added});
}
