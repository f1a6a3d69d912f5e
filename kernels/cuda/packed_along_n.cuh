// How warpgroup.cuh reads a KxN weight that is packed along its COLUMNS, as with transpose=False.
//
// The order of columns is free, so lane 4g + t takes LANE_COLUMNS adjacent ones, of rows 2t and
// 2t + 1 of every eight. A warp's columns lie in one group, and each row has a scale of its own.
#pragma once
#include "hopper.cuh"
#include "staging.cuh"

using XOrder = Slabs<BM, STEP_X_BYTES>;

constexpr int LANE_COLUMNS = 2 * TILES, LANE_BITS = LANE_COLUMNS * BITS;
constexpr int BLOCK_GROUPS = cdiv(BN, GROUP_SIZE), BLOCK_SCALE_BYTES = BLOCK_GROUPS * SCALE_BYTES;
constexpr Offset PITCH = Offset(COLUMNS) * BITS / 8;
constexpr Offset SCALE_PITCH = COLUMNS / GROUP_SIZE * SCALE_BYTES;

// Two of a `HalfScaling`'s three factors, since a format fixes the third. The copiers turn them
// round, so that one read gives a lane all of its own for 32 rows.
struct Factors {
  alignas(16) unsigned short scales[BLOCK_GROUPS][BK], others[BLOCK_GROUPS][BK];

  static DEVICE int place(unsigned row) {
    return row / 32 * 32 + row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2;
  }
};

struct Step {
  using XPanel = Panel<BM, STEP_X_BYTES, X_ROW_BYTES, ELEMENT_BYTES, 1, XOrder>;
  using WeightPanel = Panel<BK, BN * BITS / 8, PITCH, 4, 1, Padded<BN * BITS / 8>>;
  // The swizzle repeats at 1024 bytes, counted from address zero.
  static constexpr int SIZE = cdiv(XPanel::SIZE + WeightPanel::SIZE, 1024) * 1024;
  static_assert(STAGES * SIZE + 2 * sizeof(Factors) <= SHARED_BYTES, "each must be provided");

  char* memory;
  Factors& factors;

  static DEVICE Step of(const Block&, unsigned step) {
    Factors* both = reinterpret_cast<Factors*>(shared_memory() + STAGES * SIZE);
    return {shared_memory() + step % STAGES * SIZE, both[step % 2]};
  }
};

struct Copier {
  static constexpr int ROWS = cdiv(BK, COPIERS);

  const Block& block;
  Source x;
  // This thread's rows of the next step, which wait in registers until its buffer is free.
  Words<BLOCK_SCALE_BYTES> scales[ROWS], biases[ROWS];

  DEVICE Copier(const Block& block)
      : block(block),
        x(block.call.x + (block.first_token + Step::XPanel::first_row()) * X_ROW_BYTES,
          block.call.m - block.first_token - Step::XPanel::first_row()) {
    after_barrier(-1);
  }

  DEVICE int first_column() const { return 2 * block.tile.first_pair; }

  template <bool ALIGNED>
  DEVICE void fetch(int step) const {
    const int first = (block.first_step + step) * BK, row = first + Step::WeightPanel::first_row();
    char* memory = Step::of(block, step).memory;
    Step::WeightPanel::fill<ALIGNED>(memory + Step::XPanel::SIZE,
                                     {block.tile.sides[0].values + row * PITCH, K - row},
                                     first_column() / 8 * BITS);
    Step::XPanel::fill<ALIGNED>(memory, x, Offset(first) * ELEMENT_BYTES);
  }

  DEVICE void start(int step) const {
    if (step < block.steps && block.aligned) {
      fetch<true>(step);
    } else if (step < block.steps) {
      fetch<false>(step);
    }
    commit_copies();
  }

  template <int WIDTH>
  DEVICE void read_scales(int step) {
    const Weight& weight = block.tile.sides[0];
    const int byte = first_column() / GROUP_SIZE * SCALE_BYTES;
    const int across = bytes_left<BLOCK_SCALE_BYTES, SCALE_PITCH, COLUMNS % BN == 0>(byte);
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      const int own = i * COPIERS + threadIdx.x % COPIERS, row = (block.first_step + step) * BK + own;
      const int present = own < BK && row < K ? across : 0;
      const Offset at = row * SCALE_PITCH + byte;
      scales[i] = load<BLOCK_SCALE_BYTES, WIDTH>(weight.scales + at, present);
      if constexpr (AFFINE) biases[i] = load<BLOCK_SCALE_BYTES, WIDTH>(weight.biases + at, present);
    }
  }

  DEVICE void after_barrier(int step) {
    if (block.aligned) {
      read_scales<widest(BLOCK_SCALE_BYTES, SCALE_PITCH)>(step + 1);
    } else {
      read_scales<SCALE_BYTES>(step + 1);
    }
  }

  DEVICE void before_barrier(int step) const {
    Factors& factors = Step::of(block, step).factors;
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      const int own = i * COPIERS + threadIdx.x % COPIERS;
      if (own >= BK) continue;
#pragma unroll
      for (int group = 0; group < BLOCK_GROUPS; ++group) {
        const int word = group * SCALE_BYTES / 4, shift = group * SCALE_BYTES % 4 * 8;
        const HalfScaling scaling =
            half_scaling(scales[i].at[word] >> shift, AFFINE ? biases[i].at[word] >> shift : 0);
        factors.scales[group][Factors::place(own)] = scaling.scale;
        factors.others[group][Factors::place(own)] = AFFINE ? scaling.bias : scaling.widen;
      }
    }
  }
};

// `first_column` is the warp's first in the panel.
struct Unpacker {
  Step step;
  int first_column;

  // Which of the warp's pairs of columns `gather_sums` means.
  static DEVICE int pair(int counted) { return counted % 8 * TILES + counted / 8; }

  // This lane's codes of one row, from the lowest bit up.
  DEVICE unsigned codes(int row) const {
    const unsigned bit = first_column * BITS + threadIdx.x % 32 / 4 * LANE_BITS;
    const char* panel = step.memory + Step::XPanel::SIZE;
    if constexpr (LANE_BITS % 8 == 0 && 32 % LANE_BITS == 0) {
      return Step::WeightPanel::read<LANE_BITS / 8>(panel, row, bit / 8).at[0];
    } else {
      const auto word = [&](int next) -> unsigned long long {
        return Step::WeightPanel::read<4>(panel, row, (bit / 32 + next) * 4).at[0];
      };
      return (word(1) << 32 | word(0)) >> bit % 32;
    }
  }

  // Two products' weights, from `first` along K on.
  DEVICE void batch(unsigned (&a)[2][TILES][4], int first) const {
    const int t = threadIdx.x % 4, group = first_column / GROUP_SIZE;
    const auto own = [&](const unsigned short* factors) {
      const uint4 four = *reinterpret_cast<const uint4*>(factors + first + 8 * t);
      return Words<16>{four.x, four.y, four.z, four.w};
    };
    const Words<16> scales = own(step.factors.scales[group]);
    const Words<16> others = own(step.factors.others[group]);
#pragma unroll
    for (int eight = 0; eight < 4; ++eight) {
      HalfScaling scaling = half_scaling(0, 0);
      scaling.scale = scales.at[eight];
      (AFFINE ? scaling.bias : scaling.widen) = others.at[eight];
      const int row = first + 8 * eight + 2 * t;
      const unsigned low = codes(row), high = codes(row + 1);
#pragma unroll
      for (int r = 0; r < LANE_COLUMNS; ++r) {
        const int bit = r * BITS, from = bit + BITS <= 16 ? 0 : bit;
        const unsigned both = permute(low >> from, high >> from, 0x5410u) >> (bit - from);
        a[eight / 2][r / 2][eight % 2 * 2 + r % 2] =
            scaled_pair(both & ((1u << BITS) - 1) * BOTH, scaling);
      }
    }
  }
};
