// The second pass over a long context: joins the parts that attention.cu left for each query row.
// A warp takes eight quads of one row, and each quarter of its lanes every fourth part.
#include "attention_parts.cuh"

KERNEL(32 * WARPS)
KERNEL_NAME(const float* parts, const Element* sinks, Element* out, int heads, int rows,
            int splits, int with_sinks) {
  const int query = blockIdx.x, lane = threadIdx.x % 32;
  const int quad = (blockIdx.y * WARPS + threadIdx.x / 32) * 8 + lane % 8;
  parts += Offset(query) * splits * PART_FLOATS;
  Part part = join_stored<4>(parts, min(quad, QUADS - 1), lane / 8, splits);
#pragma unroll
  for (int apart = 8; apart < 32; apart *= 2) {
    const auto theirs = [&](float own) { return from_lane_xor(own, apart); };
    const float4 sums = part.sums;
    const float4 other = {theirs(sums.x), theirs(sums.y), theirs(sums.z), theirs(sums.w)};
    part.absorb<1>({Part{theirs(part.top), theirs(part.total), other}});
  }
  if (lane < 8 && quad < QUADS) {
    Output{out, with_sinks ? sinks : nullptr, heads, rows}.store(part, query, quad);
  }
}
