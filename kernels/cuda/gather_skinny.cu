// An expert product for few tokens, in any order. Each chosen expert's weights are read once for
// every TOKEN_TILES x 8 choices that name it.
//
// A block takes one expert and WN x TILES x 16 of its rows. There are at most 32 x ROUNDS choices,
// and each `fanout` of them share a row of x. The grid starts with SHARED more experts, which every
// token passes through, and whose results are the next piece of the output.
#include "routing.cuh"
#include "stack.cuh"
#include "streaming.cuh"

constexpr int TOKENS = INTEGERS ? 1 : 8 * TOKEN_TILES, WARP_SUMS = TILES * TOKEN_TILES * 32;

struct Shared {
  float4 sums[WARPS > 1 ? WN * WARPS * WARP_SUMS : 1];
  int expert, count;
  unsigned short choices[32 * ROUNDS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the sums and the list must be provided");

// One warp lists the choices of this block's expert. With fewer choices than experts, the grid has
// a slot for each choice instead, and the first to name an expert does all its work.
DEVICE void list_choices(Shared& shared, const unsigned* indices, int m, int experts) {
  const int lane = threadIdx.x, slot = blockIdx.y - SHARED;
  int named[ROUNDS];
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round)
    named[round] = 32 * round + lane < m ? expert_at(indices, 32 * round + lane, experts) : -1;
  const int expert = m < experts ? expert_at(indices, slot, experts) : slot;
  int count = 0;
  bool taken = false;
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const int choice = 32 * round + lane;
    const bool ours = named[round] == expert;
    const unsigned lanes = lanes_where(ours);
    if (ours) shared.choices[count + __popc(lanes & ((1u << lane) - 1))] = choice;
    count += __popc(lanes);
    taken = taken || (ours && choice < slot);
  }
  if (m < experts && lanes_where(taken)) count = 0;
  if (lane == 0) shared.expert = expert, shared.count = count;
}

// A shared expert's list holds the rows of its own output.
DEVICE void list_tokens(Shared& shared, int tokens) {
  for (int token = threadIdx.x; token < tokens; token += 32)
    shared.choices[token] = token * SHARED + blockIdx.y;
  if (threadIdx.x == 0) shared.expert = blockIdx.y, shared.count = tokens;
}

// `indices_at` is the byte at which they start in their buffer.
KERNEL(32 * WARPS * WN)
KERNEL_NAME(STACK_INPUTS, const unsigned* indices OUTPUTS SIZES, int experts, int fanout,
            int indices_at) {
  indices += indices_at / 4;
  Call call = {};
  TAKE_SIZES;
  TAKE_OPERANDS;
  TAKE_EPILOGUE;
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  if (WITH_SHARED && blockIdx.y < SHARED) {
    EACH_SHARED(TAKE_PACKED)
    if (threadIdx.x < 32) list_tokens(shared, m / fanout);
    call = with_shared(call);
    call.weights[0].out = next_piece<Element>(out0, Offset(m) * n0);
    call.m = m / fanout * SHARED, fanout = SHARED;
  } else if (threadIdx.x < 32) {
    list_choices(shared, indices, m, experts);
  }
  __syncthreads();
  const int count = shared.count, part = threadIdx.x / 32 % WARPS, team = threadIdx.x / 32 / WARPS;
  const bool aligned = stacks_aligned(call);
  call = with_expert(call, shared.expert);
  const Tile tile = find_tile(call, blockIdx.x * WN + team, 8 * TILES);
#pragma unroll 1
  for (int first = 0; first < count; first += TOKENS) {
    ChosenRows rows;
#pragma unroll
    for (int j = 0; j < TOKEN_TILES; ++j) {
      const int place = first + 8 * j + lane_token();
      rows.rows[j] = place < count ? x + shared.choices[place] / unsigned(fanout) * X_ROW_BYTES : nullptr;
    }
    float sums[TILES][TOKEN_TILES][4] = {};
    accumulate(sums, rows, tile, part, aligned);
    if (WARPS > 1 && first) __syncthreads();
    gather_sums<WARPS>(sums, part, shared.sums + (WARPS > 1 ? team * WARPS * WARP_SUMS : 0),
                       [&](int token, int pair, float2 total) {
                         if (token < TOKENS && first + token < count)
                           store_pair(call, tile, shared.choices[first + token], pair, total);
                       });
  }
}
