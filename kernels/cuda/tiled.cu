// A tensor-core GEMM whose operands stream through STAGES buffers of shared memory.
//
// A block computes BM tokens by BN weight rows, BK deep at a time. Its warps are WM x WN x WK:
// the last splits each BK. Weights stay packed until they are in registers. With SPLITS above 1,
// blocks share K too, and leave float32 sums for reduce.cu.
#include "fragments.cuh"
#include "panel.cuh"

constexpr int THREADS = 32 * WM * WN * WK;
constexpr int TILES = BN / WN / 16, TOKEN_TILES = BM / WM / 8;
constexpr int STEPS = cdiv(K, BK), STEPS_A_BLOCK = cdiv(STEPS, SPLITS);
constexpr int STEP_SCALES = cdiv(BK, GROUP_SIZE) * SCALE_BYTES;

using XPanel = Panel<BM, BK * ELEMENT_BYTES, X_ROW_BYTES, ELEMENT_BYTES, X_RUN_BYTES>;
using WeightPanel = Panel<BN, BK * WEIGHT_BITS / 8, ROW_BYTES, WORD_BYTES, RUN_BYTES>;
using ScalePanel = Panel<BN, STEP_SCALES, SCALE_ROW_BYTES, SCALE_BYTES, SCALE_BYTES>;

constexpr int WEIGHTS_AT = XPanel::SIZE, SCALES_AT = WEIGHTS_AT + WeightPanel::SIZE;
constexpr int BIASES_AT = SCALES_AT + SCALED * ScalePanel::SIZE;
constexpr int STAGE_BYTES = BIASES_AT + AFFINE * ScalePanel::SIZE;
static_assert(STAGES * STAGE_BYTES <= SHARED_BYTES, "the launch must provide every stage");

// The panel holds each 16 rows as one side of 8 pairs, then the other.
DEVICE const char* weight_row(const Tile& tile, int row, const char* Weight::* array,
                              Offset pitch) {
  const int side = row / 8 % 2;
  const char* start = side ? tile.sides[1].*array : tile.sides[0].*array;
  return start + tile.readable_row(row / 16 * 8 + row % 8, side) * pitch;
}

template <bool ALIGNED>
DEVICE void fetch(char* stage, const Call& call, const Tile& tile, int first_token, int step) {
  WeightPanel::fill<THREADS, ALIGNED>(
      stage + WEIGHTS_AT, Offset(step) * (BK * WEIGHT_BITS / 8), BN,
      [&](int row) { return weight_row(tile, row, &Weight::values, ROW_BYTES); });
  if constexpr (QUANTIZED) {
    const Offset byte = Offset(step * BK / GROUP_SIZE) * SCALE_BYTES;
    ScalePanel::fill<THREADS, ALIGNED>(stage + SCALES_AT, byte, BN, [&](int row) {
      return weight_row(tile, row, &Weight::scales, SCALE_ROW_BYTES);
    });
    if constexpr (AFFINE) {
      ScalePanel::fill<THREADS, ALIGNED>(stage + BIASES_AT, byte, BN, [&](int row) {
        return weight_row(tile, row, &Weight::biases, SCALE_ROW_BYTES);
      });
    }
  }
  // A token past M is one column of the product, so whatever its row holds reaches no other.
  const char* x = call.x + first_token * X_ROW_BYTES;
  XPanel::fill<THREADS, ALIGNED>(stage, Offset(step) * (BK * ELEMENT_BYTES),
                                 min(BM, call.m - first_token),
                                 [&](int row) { return x + row * X_ROW_BYTES; });
}

// `row` and `token` are this lane's first in the panels, and `run` its first along K.
DEVICE void multiply(float (&sums)[TILES][TOKEN_TILES][4], const char* stage, int row, int token,
                     int first_run) {
#pragma unroll
  for (int chunk = 0; chunk < BK / CHUNK / WK; ++chunk) {
    const int run = first_run + chunk * WK * 4;
    Run runs[TILES][2];
    HalfScaling scalings[TILES][2] = {};
#pragma unroll
    for (int r = 0; r < 2 * TILES; ++r) {
      runs[r / 2][r % 2] =
          WeightPanel::read<RUN_BYTES>(stage + WEIGHTS_AT, row + 8 * r, run * RUN_BYTES);
      if constexpr (QUANTIZED) {
        const auto scale = [&](int at) {
          const int byte = run * RUN / GROUP_SIZE * SCALE_BYTES;
          return ScalePanel::read<SCALE_BYTES>(stage + at, row + 8 * r, byte).at[0] * BOTH;
        };
        scalings[r / 2][r % 2] = half_scaling(scale(SCALES_AT), AFFINE ? scale(BIASES_AT) : 0);
      }
    }
    multiply_chunk(sums, runs, scalings, [&](int j, int piece) {
      return XPanel::read<16>(stage + 8 * j * BK * ELEMENT_BYTES, token,
                              run * X_RUN_BYTES + piece * 16);
    });
  }
}

#if SPLITS == 1
KERNEL(THREADS) KERNEL_NAME(INPUTS OUTPUTS SIZES) {
  Call call = {};
  TAKE_SIZES;
  TAKE_OPERANDS;
  TAKE_EPILOGUE;
#else
KERNEL(THREADS) KERNEL_NAME(INPUTS, float2* partials SIZES) {
  Call call = {};
  TAKE_SIZES;
  TAKE_OPERANDS;
#endif
  // Neighbouring blocks share weights, so that all but the first find them in L2.
  const int token_blocks = cdiv(m, BM), first_token = blockIdx.x % token_blocks * BM;
  const int tile_index = blockIdx.x / token_blocks;
  const Tile tile = find_tile(call, tile_index, BN / 2);
  const int first_step = blockIdx.y * STEPS_A_BLOCK, steps = min(STEPS_A_BLOCK, STEPS - first_step);
  const bool aligned = is_aligned(call.x) && tile.aligned();

  const auto stage = [](unsigned step) { return shared_memory() + step % STAGES * STAGE_BYTES; };
  const auto start = [&](int step) {
    if (step < steps && aligned) {
      fetch<true>(stage(step), call, tile, first_token, first_step + step);
    } else if (step < steps) {
      fetch<false>(stage(step), call, tile, first_token, first_step + step);
    }
    commit_copies();
  };

  const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32, part = warp % WK;
  const int warp_row = warp / WK % WN * (BN / WN), warp_token = warp / (WK * WN) * (BM / WM);
  float sums[TILES][TOKEN_TILES][4] = {};
#pragma unroll 1
  for (int step = 1 - STAGES; step < steps; ++step) {
    if (step >= 0) {
      wait_for_copies<STAGES - 2>();
      // Past this barrier the step's data is whole, and the last step's buffer is free.
      __syncthreads();
    }
    start(step + STAGES - 1);
    if (step < 0) continue;
    multiply(sums, stage(step), warp_row + lane / 4, warp_token + lane / 4, 4 * part + lane % 4);
  }

  if constexpr (WK > 1) __syncthreads();
  float4* scratch =
      reinterpret_cast<float4*>(shared_memory()) + warp / WK * (WK * TILES * TOKEN_TILES * 32);
  gather_sums<WK>(sums, part, scratch, [&](int token, int pair, float2 total) {
    token += first_token + warp_token, pair += warp_row / 2;
#if SPLITS == 1
    store_pair(call, tile, token, pair, total);
#else
    const Offset pairs = gridDim.x / token_blocks * Offset(BN / 2);
    const Offset at = (Offset(blockIdx.y) * m + token) * pairs + tile_index * (BN / 2) + pair;
    if (token < m) partials[at] = total;
#endif
  });
}
