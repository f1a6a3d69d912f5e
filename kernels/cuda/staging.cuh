// What the tiled kernels share: a block's place, and its STAGES buffers of shared memory.
//
// A block computes BM tokens by BN weight rows, BK deep at a time, with WM x WN x WK warps and
// THREADS in all. Weights stay packed until they are in registers. With SPLITS above 1, blocks
// share K, and leave float32 sums for reduce.cu.
#pragma once
#include "epilogue.cuh"
#include "panel.cuh"

// A warp's tiles of 16 weight rows, and of 8 tokens.
constexpr int TILES = BN / WN / 16, TOKEN_TILES = BM / WM / 8;
constexpr int STEPS = cdiv(K, BK), STEPS_A_BLOCK = cdiv(STEPS, SPLITS);
constexpr int STEP_X_BYTES = BK * ELEMENT_BYTES, STEP_WEIGHT_BYTES = BK * WEIGHT_BITS / 8;
constexpr int STEP_SCALE_BYTES = cdiv(BK, GROUP_SIZE) * SCALE_BYTES;

struct Block {
  const Call& call;
  float2* partials;
  Tile tile;
  int tile_index, first_token, first_step, steps;
  bool aligned;

  // `token` and `pair` count from the block's first.
  DEVICE void store(int token, int pair, float2 total) const {
    token += first_token;
    if constexpr (SPLITS == 1) {
      store_pair(call, tile, token, pair, total);
    } else if (token < call.m) {
      const Offset pairs = gridDim.x / cdiv(call.m, BM) * Offset(BN / 2);
      partials[(Offset(blockIdx.y) * call.m + token) * pairs + tile_index * (BN / 2) + pair] =
          total;
    }
  }

  // A panel holds each 16 rows as one side of 8 pairs, then the other.
  DEVICE Source weight_source(unsigned row, const char* Weight::* array, Offset pitch) const {
    const int side = row / 8 % 2, own = tile.row(row / 16 * 8 + row % 8, side);
    const char* start = side ? tile.sides[1].*array : tile.sides[0].*array;
    return {start + own * pitch, tile.sides[0].n - own};
  }
};

// One step's operands. Each stage starts at a multiple of ALIGNMENT.
template <class XOrder, class WeightOrder, int ALIGNMENT>
struct Stage {
  // L1 serves one row a cycle however few its bytes, so scales come for SPAN steps at once, into
  // RING buffers of their own.
  static constexpr int SPAN = cdiv(16, STEP_SCALE_BYTES), RING = cdiv(STAGES - 1, SPAN) + 1;
  static constexpr int SPAN_BYTES = SPAN * STEP_SCALE_BYTES;

  using XPanel = Panel<BM, STEP_X_BYTES, X_ROW_BYTES, ELEMENT_BYTES, 1, XOrder>;
  using WeightPanel = Panel<BN, STEP_WEIGHT_BYTES, ROW_BYTES, WORD_BYTES, 1 + GATED, WeightOrder>;
  using ScalePanel = Panel<BN, SPAN_BYTES, SCALE_ROW_BYTES, SCALE_BYTES, 1 + GATED,
                           ByLanes<SPAN_BYTES, SCALE_BYTES>>;

  static constexpr int SIZE = cdiv(XPanel::SIZE + WeightPanel::SIZE, ALIGNMENT) * ALIGNMENT;
  static constexpr int SPAN_SIZE = (SCALED + AFFINE) * ScalePanel::SIZE;
  static_assert(STAGES * SIZE + RING * SPAN_SIZE <= SHARED_BYTES, "every buffer must be provided");

  // Worked out once: doing so at every step would take as many instructions as the products.
  struct Sources {
    Source x, values, scales, biases;
  };

  char *memory, *scales;
  // The steps of K that come before this one, in any block.
  unsigned depth;

  static DEVICE Stage of(const Block& block, unsigned step) {
    const unsigned depth = block.first_step + step;
    char* ring = shared_memory() + STAGES * SIZE;
    return {shared_memory() + step % STAGES * SIZE, ring + depth / SPAN % RING * SPAN_SIZE, depth};
  }

  static DEVICE Sources sources(const Block& block) {
    const int token = block.first_token + XPanel::first_row();
    return {{block.call.x + token * X_ROW_BYTES, block.call.m - token},
            block.weight_source(WeightPanel::first_row(), &Weight::values, ROW_BYTES),
            block.weight_source(ScalePanel::first_row(), &Weight::scales, SCALE_ROW_BYTES),
            block.weight_source(ScalePanel::first_row(), &Weight::biases, SCALE_ROW_BYTES)};
  }

  // Starts the copies of one of the block's steps, as one group. Past the last, it is empty.
  static DEVICE void start(const Block& block, const Sources& from, int step) {
    if (step < block.steps && block.aligned) {
      of(block, step).template fetch<true>(from, step == 0);
    } else if (step < block.steps) {
      of(block, step).template fetch<false>(from, step == 0);
    }
    commit_copies();
  }

  template <bool ALIGNED>
  DEVICE void fetch(const Sources& from, bool first) const {
    WeightPanel::template fill<ALIGNED>(memory + XPanel::SIZE, from.values,
                                        Offset(depth) * STEP_WEIGHT_BYTES);
    if (QUANTIZED && (first || depth % SPAN == 0)) {
      const Offset byte = Offset(depth / SPAN) * SPAN_BYTES;
      ScalePanel::template fill<ALIGNED>(scales, from.scales, byte);
      if (AFFINE) ScalePanel::template fill<ALIGNED>(scales + ScalePanel::SIZE, from.biases, byte);
    }
    XPanel::template fill<ALIGNED>(memory, from.x, Offset(depth) * STEP_X_BYTES);
  }

  template <int COUNT>
  DEVICE Words<COUNT> weights(int row, int byte) const {
    return WeightPanel::template read<COUNT>(memory + XPanel::SIZE, row, byte);
  }

  DEVICE HalfScaling scaling(int row, int run) const {
    if constexpr (!QUANTIZED) return {};
    const auto read = [&](const char* panel) {
      const int byte = depth % SPAN * STEP_SCALE_BYTES + run * RUN / GROUP_SIZE * SCALE_BYTES;
      return ScalePanel::template read<SCALE_BYTES>(panel, row, byte).at[0] * BOTH;
    };
    return half_scaling(read(scales), AFFINE ? read(scales + ScalePanel::SIZE) : 0);
  }
};
