// An expert block's last product, for few tokens: each token's TOP_K results, times their scores,
// are added to its residual and rounded once.
//
// A block takes BM tokens and TILES x 16 columns. It makes one pass along K for each expert that
// any of them chose, and its WARPS warps take equal stretches of those passes. SHARED more
// passes follow, for the experts that every token passes through.
#include "routing.cuh"
#include "stack.cuh"
#include "streaming.cuh"

static_assert(BM * TOP_K <= 32 && BM <= 8, "a choice needs a lane, and a token a column");

constexpr int SCORE_BYTES = FLOAT32_SCORES ? 4 : ELEMENT_BYTES;

// The block's choices, one in each lane of every warp.
struct Choices {
  unsigned expert;
  float score;
  // The lanes that share this one's pass, and the first lane of each pass.
  unsigned partners, leaders;

  static DEVICE unsigned of_token(int token) {
    return token < BM ? ~0u >> (32 - TOP_K) << token * TOP_K : 0;
  }

  static DEVICE unsigned earlier() {
    return (1u << threadIdx.x % 32) - 1;
  }

  DEVICE Choices(const unsigned* indices, const char* scores, int count, int experts) {
    const int lane = threadIdx.x % 32, own = min(lane, count - 1);
    const auto bits = load<SCORE_BYTES, SCORE_BYTES>(scores + own * SCORE_BYTES, SCORE_BYTES);
    score = FLOAT32_SCORES ? __uint_as_float(bits.at[0]) : element_at(bits.at, 0);
    expert = expert_at(indices, own, experts);
    leaders = ~0u >> (32 - count);
    partners = 1u << lane;
    if constexpr (BM > 1) {
      partners = lanes_sharing(expert, experts) & leaders;
      // A token has one column in a pass, so an expert that it names again needs another.
      partners &= lanes_sharing(__popc(partners & earlier() & of_token(lane / TOP_K)), TOP_K);
      leaders &= lanes_where(!(partners & earlier()));
    }
  }

  DEVICE int leader_of(int pass) const {
    return BM > 1 ? __popc(lanes_where(__popc(leaders & earlier()) <= pass)) - 1 : pass;
  }
};

// The block's tile of one shared expert, whose weight is K columns of a wider matrix.
DEVICE Tile shared_tile(Call shared, int expert) {
  Weight& weight = shared.weights[0];
  weight.values += expert * ROW_BYTES;
  if constexpr (SCALED) weight.scales += expert * SCALE_ROW_BYTES;
  if constexpr (AFFINE) weight.biases += expert * SCALE_ROW_BYTES;
  Tile tile = find_tile(shared, blockIdx.x, 8 * TILES);
  tile.side_by_side = SHARED;
  return tile;
}

// Those that end in `_at` are the bytes at which a piece starts in its buffer.
KERNEL(32 * WARPS)
KERNEL_NAME(STACK_INPUTS, const unsigned* indices, const char* scores
            IF(WITH_SHARED)(, const char* shared_x) IF(SHARED_GATE)(, const Element* gates)
            OUTPUTS SIZES, int experts, int indices_at, int scores_at
            IF(WITH_SHARED)(, int shared_x_at) IF(SHARED_GATE)(, int gates_at)) {
  indices += indices_at / 4, scores += scores_at;
  Call call = {};
  TAKE_SIZES;
  TAKE_OPERANDS;
  EACH_SHARED(TAKE_PACKED)
  TAKE_EPILOGUE;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int first_token = blockIdx.y * BM, tokens = min(BM, m - first_token);
  const int first = first_token * TOP_K;
  // In a shared pass, each token's first choice stands for it.
  Call shared = with_shared(call);
  float shared_score = 1.0f;
  IF(WITH_SHARED)(shared.x = shared_x + shared_x_at + first_token * SHARED * X_ROW_BYTES;)
#if SHARED_GATE
  gates += gates_at / ELEMENT_BYTES + first_token;
  shared_score = 1.0f / (1.0f + expf(-read_element(gates + min(lane / TOP_K, tokens - 1))));
#endif
  const Choices choices(indices + first, scores + first * SCORE_BYTES, tokens * TOP_K, experts);
  const bool aligned = stacks_aligned(call) && (!WITH_SHARED || stacks_aligned(shared));
  const int routed = __popc(choices.leaders);
  const Offset turns = Offset(routed + SHARED) * TURNS;
  const int begin = turns * warp / WARPS, end = turns * (warp + 1) / WARPS;
  float totals[TILES][1][4] = {};
#pragma unroll 1
  for (int pass = begin / TURNS; max(begin, pass * TURNS) < end; ++pass) {
    const bool is_shared = WITH_SHARED && pass >= routed;
    const int leader = is_shared ? 0 : choices.leader_of(pass), turn = max(begin - pass * TURNS, 0);
    const unsigned partners =
        is_shared ? ~0u >> (32 - tokens * TOP_K) : bits_from_lane(choices.partners, leader);
    const auto choice_of = [&](int token) { return __ffs(partners & Choices::of_token(token)) - 1; };
    const Call one = with_expert(call, bits_from_lane(choices.expert, leader));
    const Tile tile = is_shared ? shared_tile(shared, pass - routed)
                                : find_tile(one, blockIdx.x, 8 * TILES);
    float sums[TILES][1][4] = {};
    if (WITH_BIAS && turn == 0) {
#pragma unroll
      for (int row = 0; row < 2 * TILES; ++row) {
        float* both = sums[row / 2][0] + row % 2 * 2;
        const Offset at = tile.readable_row(row / 2 * 8 + lane / 4, row % 2);
        both[0] = both[1] = read_element(tile.sides[0].bias + at);
      }
    }
    const int own = choice_of(lane_token());
    const char* const row = is_shared
                                ? shared.x + (own / TOP_K * SHARED + pass - routed) * X_ROW_BYTES
                                : x + (first + own) * X_ROW_BYTES;
    const ChosenRows rows = {{}, own < 0 ? nullptr : row};
    add_turns<1>(sums, rows, tile, turn, min(end - pass * TURNS, TURNS), aligned);
#pragma unroll
    for (int column = 0; column < least(BM, 2); ++column) {
      const int choice = choice_of(lane % 4 * 2 + column);
      const float score = from_lane(is_shared ? shared_score : choices.score, max(choice, 0));
#pragma unroll
      for (int row = 0; row < 2 * TILES; ++row) {
        const int i = row / 2, place = row % 2 * 2 + column;
        // Not a score of 0, which would let a NaN through from an expert that was not chosen.
        if (choice >= 0) totals[i][0][place] += score * sums[i][0][place];
      }
    }
  }
  const Tile tile = find_tile(call, blockIdx.x, 8 * TILES);
  const auto store = [&](int token, int column, float total) {
    if (token >= tokens || column >= n0) return;
    const Offset at = Offset(first_token + token) * n0 + column;
    out0[at] = to_element(WITH_RESIDUAL ? total + read_element(call.residual + at) : total);
  };
  gather_sums<WARPS>(totals, warp, reinterpret_cast<float4*>(shared_memory()),
                     [&](int token, int pair, float2 total) {
                       store(token, tile.row(pair, 0), total.x);
                       store(token, tile.row(pair, 1), total.y);
                     });
}
