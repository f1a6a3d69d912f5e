// Tensor-core arithmetic shared by the skinny and tiled kernels.
//
// The weights are the 16-row operand, as 8 pairs, and 8 tokens are the columns, so few tokens
// waste little. Lane 4g + t holds pair g and token g. The order of K within a product is free:
// lane t takes run t of each chunk of four runs, and no lane needs another's data.
#pragma once
#include "epilogue.cuh"

constexpr int CHUNK = 4 * RUN;

// In what follows a warp holds DOWN tiles of 16 weight rows by ACROSS tiles of 8 tokens.

// Adds one chunk. `x_piece(j, piece)` gives 8 elements of this lane's run, for token tile j.
template <int DOWN, int ACROSS, class XPiece>
DEVICE void multiply_chunk(float (&sums)[DOWN][ACROSS][4], const Run (&runs)[DOWN][2],
                           const HalfScaling (&scalings)[DOWN][2], XPiece x_piece) {
#pragma unroll
  for (int piece = 0; piece < RUN / 8; ++piece) {
    unsigned a[2][DOWN][4];
#pragma unroll
    for (int i = 0; i < DOWN; ++i) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          a[pair / 2][i][pair % 2 * 2 + side] =
              weight_pair(runs[i][side], 4 * piece + pair, scalings[i][side]);
        }
      }
    }
#pragma unroll
    for (int j = 0; j < ACROSS; ++j) {
      const Words<16> b = x_piece(j, piece);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int i = 0; i < DOWN; ++i)
          mma(sums[i][j], a[half][i], b.at[2 * half], b.at[2 * half + 1]);
      }
    }
  }
}

// The same through `quick_pairs`. It is x that is put in their order, once for all the rows.
template <int DOWN, int ACROSS, class XPiece>
DEVICE void multiply_quickly(float (&sums)[DOWN][ACROSS][4], const Run (&runs)[DOWN][2],
                             const unsigned (&scales)[DOWN][2], XPiece x_piece) {
#pragma unroll
  for (int piece = 0; piece < RUN_BYTES / 4; ++piece) {
    unsigned pairs[DOWN][2][4];
#pragma unroll
    for (int row = 0; row < 2 * DOWN; ++row)
      quick_pairs(pairs[row / 2][row % 2], runs[row / 2][row % 2].at[piece], scales[row / 2][row % 2]);
#pragma unroll
    for (int j = 0; j < ACROSS; ++j) {
      const Words<16> x = x_piece(j, piece);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const unsigned b0 = permute(x.at[half], x.at[half + 2], 0x5410u);
        const unsigned b1 = permute(x.at[half], x.at[half + 2], 0x7632u);
#pragma unroll
        for (int i = 0; i < DOWN; ++i) {
          const unsigned a[4] = {pairs[i][0][2 * half], pairs[i][1][2 * half],
                                 pairs[i][0][2 * half + 1], pairs[i][1][2 * half + 1]};
          mma(sums[i][j], a, b0, b1);
        }
      }
    }
  }
}

// Adds, in a fixed order, the sums of the PARTS warps that shared K, and calls
// `store(token, pair, sums)` with indices within the warp's tile. `scratch` is those warps' own.
template <int PARTS, int DOWN, int ACROSS, class Store>
DEVICE void gather_sums(const float (&sums)[DOWN][ACROSS][4], int part, float4* scratch,
                        Store store) {
  const int lane = threadIdx.x % 32;
  const auto emit = [&](int i, int j, float4 total) {
    const int token = 8 * j + lane % 4 * 2, pair = 8 * i + lane / 4;
    store(token, pair, float2{total.x, total.z});
    store(token + 1, pair, float2{total.y, total.w});
  };
#pragma unroll
  for (int j = 0; j < ACROSS; ++j) {
#pragma unroll
    for (int i = 0; i < DOWN; ++i) {
      const float4 own = {sums[i][j][0], sums[i][j][1], sums[i][j][2], sums[i][j][3]};
      if constexpr (PARTS == 1) {
        emit(i, j, own);
      } else {
        scratch[((j * DOWN + i) * PARTS + part) * 32 + lane] = own;
      }
    }
  }
  if constexpr (PARTS > 1) {
    __syncthreads();
    for (int fragment = part; fragment < DOWN * ACROSS; fragment += PARTS) {
      float4 total = {};
#pragma unroll
      for (int other = 0; other < PARTS; ++other) {
        const float4 next = scratch[(fragment * PARTS + other) * 32 + lane];
        total = {total.x + next.x, total.y + next.y, total.z + next.z, total.w + next.w};
      }
      emit(fragment % DOWN, fragment / DOWN, total);
    }
  }
}
