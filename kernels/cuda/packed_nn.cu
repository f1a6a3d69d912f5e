// Tokens times a KxN weight that is packed along N, as with transpose=False, on the tensor cores.
//
// A warp takes TOKEN_TILES x 8 tokens and 64 of the COLUMNS, and WARPS of them take turns along K,
// 32 rows at a time. A block holds WN such teams. Neither order matters to a product, so lane 4g + t
// reads eight adjacent columns, from 8g on, of eight adjacent rows, from 8t on.
#include "fragments.cuh"

constexpr int TILES = 4, DEPTH = 32;
constexpr Offset PITCH = Offset(COLUMNS) * BITS / 8;
constexpr Offset SCALE_PITCH = COLUMNS / GROUP_SIZE * SCALE_BYTES;

// One lane's eight rows of a step. Those past K are zero.
struct Patch {
  Words<BITS> codes[8];
  unsigned scales[8], biases[8];

  DEVICE void fetch(const Weight& weight, int first) {
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      const bool within = first + (K % 8 ? r : 0) < K;
      const auto scale = [&](const char* array) {
        const char* from = array + first * SCALE_PITCH + r * SCALE_PITCH;
        return load<SCALE_BYTES, SCALE_BYTES>(from, within ? SCALE_BYTES : 0).at[0];
      };
      codes[r] =
          load<BITS, widest(BITS, 4)>(weight.values + first * PITCH + r * PITCH, within ? BITS : 0);
      scales[r] = scale(weight.scales);
      biases[r] = AFFINE ? scale(weight.biases) : 0;
    }
  }

  // In what follows, the low half of a word belongs to row r, and the high half to the next.
  static DEVICE unsigned low_halves(unsigned low, unsigned high) {
    return permute(low, high, 0x5410u);
  }

  DEVICE HalfScaling scaling(int r) const {
    if constexpr (AFFINE) {
      return half_scaling(low_halves(scales[r], scales[r + 1]),
                          low_halves(biases[r], biases[r + 1]));
    }
    const HalfScaling low = half_scaling(scales[r], 0), high = half_scaling(scales[r + 1], 0);
    return {low_halves(low.widen, high.widen), low_halves(low.scale, high.scale), MINUS_ZERO};
  }

  DEVICE unsigned column_codes(int r, int column) const {
    // Sixteen bits hold several codes, if none of them lies across the edge.
    constexpr int EDGE = 16 % BITS ? 8 : 16, LAST = cdiv(BITS, 4) - 1;
    const int bit = column * BITS, from = bit / EDGE * EDGE;
    const auto window = [&](const Words<BITS>& row) {
      return unsigned((static_cast<unsigned long long>(row.at[LAST]) << 32 | row.at[0]) >> from);
    };
    const unsigned both = low_halves(window(codes[r]), window(codes[r + 1]));
    return both >> (bit - from) & ((1u << BITS) - 1) * BOTH;
  }
};

template <int X_WIDTH>
DEVICE void accumulate(float (&sums)[TILES][TOKEN_TILES][4], const char* x, int tokens,
                       const Weight& weight, int part) {
  const int lane = threadIdx.x % 32;
  Patch next;
  next.fetch(weight, part * DEPTH + lane % 4 * 8);
#pragma unroll 1
  for (int step = part; step < cdiv(K, DEPTH); step += WARPS) {
    const int first = step * DEPTH + lane % 4 * 8;
    unsigned a[2][TILES][4];
#pragma unroll
    for (int r = 0; r < 8; r += 2) {
      const HalfScaling scaling = next.scaling(r);
#pragma unroll
      for (int column = 0; column < 8; ++column)
        a[r / 4][column / 2][r % 4 + column % 2] = scaled_pair(next.column_codes(r, column), scaling);
    }
    const Offset byte = Offset(first) * ELEMENT_BYTES;
    const int present = bytes_left<16, X_ROW_BYTES, K % DEPTH == 0>(byte);
    Words<16> b[TOKEN_TILES];
#pragma unroll
    for (int j = 0; j < TOKEN_TILES; ++j) {
      const int token = 8 * j + lane / 4;
      b[j] = load<16, X_WIDTH>(x + token * X_ROW_BYTES + byte, token < tokens ? present : 0);
    }
    next.fetch(weight, first + WARPS * DEPTH);
#pragma unroll
    for (int j = 0; j < TOKEN_TILES; ++j) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int i = 0; i < TILES; ++i)
          mma(sums[i][j], a[half][i], b[j].at[2 * half], b[j].at[2 * half + 1]);
      }
    }
  }
}

KERNEL(32 * WARPS * WN) KERNEL_NAME(INPUTS OUTPUTS SIZES) {
  Call call = {};
  TAKE_SIZES;
  TAKE_OPERANDS;
  TAKE_EPILOGUE;
  const int part = threadIdx.x / 32 % WARPS, team = threadIdx.x / 32 / WARPS;
  // Neighbouring blocks share weights, so that all but the first find them in L2.
  const int token_blocks = cdiv(m, 8 * TOKEN_TILES);
  const int first = blockIdx.y * m + blockIdx.x % token_blocks * 8 * TOKEN_TILES;
  call.m = (blockIdx.y + 1) * m;
  const Tile tile = find_tile(call, blockIdx.x / token_blocks * WN + team, 8 * TILES);
  // What a lane computes from repeated columns is never stored.
  const int column = min(tile.row(threadIdx.x % 32 / 4 * 4, 0), COLUMNS - 8);
  const Offset rows_before = Offset(blockIdx.y) * K;
  const Offset group = rows_before * SCALE_PITCH + column / GROUP_SIZE * SCALE_BYTES;
  Weight weight = call.weights[0];
  weight.values += rows_before * PITCH + column / 8 * BITS;
  weight.scales += group;
  if constexpr (AFFINE) weight.biases += group;

  float sums[TILES][TOKEN_TILES][4] = {};
  const char* rows = x + first * X_ROW_BYTES;
  if (is_aligned(x)) {
    accumulate<widest(16, X_ROW_BYTES)>(sums, rows, call.m - first, weight, part);
  } else {
    accumulate<ELEMENT_BYTES>(sums, rows, call.m - first, weight, part);
  }
  float4* scratch =
      reinterpret_cast<float4*>(shared_memory()) + team * (WARPS * TILES * TOKEN_TILES * 32);
  gather_sums<WARPS>(sums, part, scratch, [&](int token, int pair, float2 total) {
    store_pair(call, tile, first + token, pair % 8 * 4 + pair / 8, total);
  });
}
