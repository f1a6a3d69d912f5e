// The second pass over a long context: joins the parts that attention.cu left for each query row.
// A warp takes a few quads of one row, and SHARES of its lanes divide the parts of each.
#include "attention_parts.cuh"

constexpr int WARP_QUADS = 32 / SHARES;

KERNEL(32 * WARPS)
KERNEL_NAME(const float* parts, Element* out, int splits) {
  const Offset row = blockIdx.x;
  const int lane = threadIdx.x % 32;
  const int quad = (blockIdx.y * WARPS + threadIdx.x / 32) * WARP_QUADS + lane % WARP_QUADS;
  parts += row * splits * PART_FLOATS;
  Part part = join_stored<SHARES>(parts, min(quad, QUADS - 1), lane / WARP_QUADS, splits);
#pragma unroll
  for (int apart = WARP_QUADS; apart < 32; apart *= 2) {
    const auto theirs = [&](float own) { return from_lane_xor(own, apart); };
    const float4 sums = part.sums;
    const float4 other = {theirs(sums.x), theirs(sums.y), theirs(sums.z), theirs(sums.w)};
    part.absorb<1>({Part{theirs(part.top), theirs(part.total), other}});
  }
  if (lane < WARP_QUADS && quad < QUADS) part.finish(out + row * VALUE_SIZE, quad);
}
