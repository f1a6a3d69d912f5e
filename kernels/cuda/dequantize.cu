// Writes a whole weight out in the activations' type, and copies x, for a dense product to follow.
// Each is one stream of pieces of eight elements. The first `weight_blocks` blocks take the weight.
#include "arguments.cuh"

// `read(piece)` is called for all of a thread's PIECES before any is stored, so the loads overlap.
template <class Read>
DEVICE void write_pieces(uint4* out, int block, int count, Read read) {
  const Offset first = Offset(block) * (THREADS * PIECES) + threadIdx.x;
  Words<16> pieces[PIECES];
#pragma unroll
  for (int i = 0; i < PIECES; ++i)
    pieces[i] = read(first + i * THREADS < count ? first + i * THREADS : 0);
#pragma unroll
  for (int i = 0; i < PIECES; ++i) {
    const unsigned* words = pieces[i].at;
    if (first + i * THREADS < count)
      out[first + i * THREADS] = {words[0], words[1], words[2], words[3]};
  }
}

DEVICE Words<16> unpacked(const Weight& weight, Offset piece) {
  const auto scale = [&](const char* array) {
    const char* from = array + piece / (GROUP_SIZE / 8) * SCALE_BYTES;
    return load<SCALE_BYTES, SCALE_BYTES>(from, SCALE_BYTES).at[0] * BOTH;
  };
  const Words<BITS> codes = load<BITS, widest(BITS, 4)>(weight.values + piece * BITS, BITS);
  const Run run = {codes.at[0], codes.at[cdiv(BITS, 4) - 1]};
  const HalfScaling scaling = half_scaling(scale(weight.scales), AFFINE ? scale(weight.biases) : 0);
  Words<16> eight;
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) eight.at[pair] = weight_pair(run, pair, scaling);
  return eight;
}

KERNEL(THREADS)
KERNEL_NAME(INPUTS, uint4* x_out, uint4* dense, int x_pieces, int weight_pieces, int weight_blocks) {
  Call call = {};
  TAKE_OPERANDS;
  const int x_block = int(blockIdx.x) - weight_blocks;
  if (x_block < 0) {
    write_pieces(dense, blockIdx.x, weight_pieces,
                 [&](Offset piece) { return unpacked(call.weights[0], piece); });
  } else if (is_aligned(x)) {
    write_pieces(x_out, x_block, x_pieces,
                 [&](Offset piece) { return load<16, 16>(x + 16 * piece, 16); });
  } else {
    write_pieces(x_out, x_block, x_pieces,
                 [&](Offset piece) { return load<16, ELEMENT_BYTES>(x + 16 * piece, 16); });
  }
}
