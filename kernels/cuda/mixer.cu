// A recurrent layer between its projections: the gated delta rule with DELTA, and else Mamba-2.
// autotune/ops/mixer.py names the arrays.
//
// A block takes ROWS rows of one head's state through all the tokens, in registers. It asks for
// everything before it uses anything, so it waits for memory once. The small arrays are asked for
// first, and the convolution and the gates are then worked out while the state arrives.
#include "arrival.cuh"
#include "elements.cuh"

constexpr int THREADS = 32 * WARPS, WIDTH = VALUE_HEADS * VALUE_SIZE;
constexpr int SHARING = VALUE_HEADS / KEY_HEADS;
// The block convolves its head's query and key, and then its own rows of the value.
constexpr int CHANNELS = 2 * KEY_SIZE + ROWS, KEY_AT = KEY_SIZE, VALUE_AT = 2 * KEY_SIZE;
// A thread holds DEPTH rows of the state, and COLUMNS of each in runs of four.
constexpr int DEPTH = ROWS * LANES / THREADS, COLUMNS = KEY_SIZE / LANES;
constexpr int NORM_WIDTH = TEAM * ROWS;
// Floats in a sector. L2 must fetch the rest of one that was only partly written.
constexpr int SECTOR = 8;

struct Shared {
  float convolved[MOST_TOKENS][CHANNELS];
  float outputs[MOST_TOKENS][ROWS];
  // What norms the query, what norms the key, and the product of the two as they were convolved.
  float norms[MOST_TOKENS][4];
  float decays[MOST_TOKENS][DECAYS];
  // Beta, or Mamba-2's time step.
  float rates[MOST_TOKENS];
  bool last;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "mixer.py must count all of Shared");

// An element that has been asked for. Converting it at once would wait for it.
template <bool IS_FLOAT = FLOAT32>
struct Pending {
  unsigned word;

  DEVICE void ask(const void* array, Offset index) {
    constexpr int BYTES = IS_FLOAT ? 4 : 2;
    read_global<BYTES, false>(&word, static_cast<const char*>(array) + index * BYTES);
  }

  DEVICE operator float() const { return IS_FLOAT ? __uint_as_float(word) : element_at(&word, 0); }
};

template <int COUNT>
DEVICE float sum_over_lanes(float value) {
#pragma unroll
  for (int mask = COUNT / 2; mask; mask /= 2) value += from_lane_xor(value, mask);
  return value;
}

DEVICE float sigmoid(float x) {
  return __fdividef(1.0f, 1.0f + two_to_the(-1.44269504f * x));
}

template <class T>
DEVICE T of_letter(int channel, T query, T key, T value) {
  return channel < KEY_AT ? query : channel < VALUE_AT ? key : value;
}

// Where a block's work lies.
struct Block {
  // Its first row among those of its key head.
  int row_in_key_head;
  int head, key_head;
  int tokens, padding;
  // Its first token among those of all sequences.
  Offset token;

  // A token past the step reads the last again, which needs no branch.
  DEVICE Offset token_at(int index) const { return token + min(index, tokens - 1); }
};

template <class T>
struct ByLetter {
  T query, key, value;

  DEVICE T of(int channel) const { return of_letter(channel, query, key, value); }
};

// One channel of the convolution.
struct Channel {
  Pending<> inputs[MOST_TOKENS], history[TAPS - 1], filter[TAPS], bias;
  // Where its history begins, and the length of a row of that.
  Offset at;
  int step;

  DEVICE void ask(const Block& block, int channel, ByLetter<const Element*> projected,
                  ByLetter<const Element*> histories, ByLetter<const Element*> filters,
                  ByLetter<const Element*> biases) {
    const int index = channel - of_letter(channel, 0, KEY_AT, VALUE_AT - block.row_in_key_head);
    const int column = of_letter(channel, Q_START, K_START, V_START) + index +
                       of_letter(channel, Q_STRIDE, K_STRIDE, V_STRIDE) * block.key_head;
    const int own = of_letter(channel, Q_CHANNEL, K_CHANNEL, V_CHANNEL) + index +
                    of_letter(channel, KEY_SIZE, KEY_SIZE, SHARING * VALUE_SIZE) * block.key_head;
    const int width = of_letter(channel, Q_WIDTH, K_WIDTH, V_WIDTH);
    step = of_letter(channel, Q_CHANNELS, K_CHANNELS, V_CHANNELS);
    at = Offset(blockIdx.y) * (TAPS - 1) * step + own;
#pragma unroll
    for (int t = 0; t < MOST_TOKENS; ++t) {
      inputs[t].ask(projected.of(channel), block.token_at(t) * width + column);
    }
#pragma unroll
    for (int i = 0; i < TAPS - 1; ++i) history[i].ask(histories.of(channel), at + i * step);
#pragma unroll
    for (int i = 0; i < TAPS; ++i) filter[i].ask(filters.of(channel), own * TAPS + i);
    if constexpr (CONV_BIAS) bias.ask(biases.of(channel), own);
  }

  DEVICE void convolve(const Block& block, int channel, Shared& shared, Element* new_history) const {
    float window[TAPS];
#pragma unroll
    for (int i = 1; i < TAPS; ++i) window[i] = history[i - 1];
#pragma unroll
    for (int t = 0; t < MOST_TOKENS; ++t) {
      if (t >= block.tokens) break;
      float sum = CONV_BIAS ? float(bias) : 0.0f;
#pragma unroll
      for (int i = 0; i < TAPS; ++i) {
        window[i] = i < TAPS - 1 ? window[i + 1] : t < block.padding ? 0.0f : float(inputs[t]);
        sum += window[i] * filter[i];
      }
      shared.convolved[t][channel] = sum * sigmoid(sum);
    }
    // Every block of a key head convolves its query and key, and the first keeps their history.
    if (channel < VALUE_AT && block.row_in_key_head) return;
#pragma unroll
    for (int i = 1; i < TAPS; ++i) new_history[at + (i - 1) * step] = to_element(window[i]);
  }
};

// One of a token's decays, with the token's rate.
struct Decay {
  Pending<> a, b;
  Pending<A_LOG_IS_FLOAT> a_log;
  Pending<DT_BIAS_IS_FLOAT> dt_bias;

  DEVICE void ask(const Block& block, int item, const Element* all_a, const Element* all_b,
                  const void* a_logs, const void* dt_biases) {
    const Offset token = block.token_at(item / DECAYS);
    const int own = block.head - block.key_head * SHARING, element = item % DECAYS;
    a.ask(all_a, token * A_WIDTH + A_START + block.key_head * A_STRIDE + own * DECAYS + element);
    if constexpr (DELTA) b.ask(all_b, token * B_WIDTH + B_START + block.key_head * B_STRIDE + own);
    a_log.ask(a_logs, block.head);
    dt_bias.ask(dt_biases, block.head * DECAYS + element);
  }

  DEVICE void store(const Block& block, int item, Shared& shared) const {
    const int t = item / DECAYS;
    const float x = float(a) + float(dt_bias);
    float step = fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x)));
    if constexpr (!DELTA) {
      step = fminf(fmaxf(step, __uint_as_float(LEAST_DT_BITS)), __uint_as_float(MOST_DT_BITS));
      if (t < block.padding && !AS_METAL_PADS) step = 0.0f;
    }
    shared.decays[t][item % DECAYS] = expf(-expf(a_log) * step);
    if (item % DECAYS == 0) shared.rates[t] = DELTA ? sigmoid(b) : step;
  }
};

// A warp takes a token. The norms are scalars, so they are applied to sums and not to elements.
DEVICE void store_norms(Shared& shared, int t, int lane) {
  float queries = 0.0f, keys = 0.0f, product = 0.0f;
#pragma unroll
  for (int i = 0; i < KEY_SIZE; i += 32) {
    const float q = shared.convolved[t][i + lane], k = shared.convolved[t][KEY_AT + i + lane];
    queries += q * q, keys += k * k, product += q * k;
  }
  queries = sum_over_lanes<32>(queries), keys = sum_over_lanes<32>(keys);
  product = sum_over_lanes<32>(product);
  if (lane) return;
  const float epsilon = __uint_as_float(KEY_EPSILON_BITS), share = 1.0f / KEY_SIZE;
  shared.norms[t][0] = inverse_root(queries * share + epsilon) * share;
  shared.norms[t][1] = inverse_root(keys * share + epsilon) * __uint_as_float(KEY_SCALE_BITS);
  shared.norms[t][2] = product;
}

// A thread's share of the state.
struct State {
  float at[DEPTH][COLUMNS];

  static DEVICE int row(int d) { return d * (THREADS / LANES) + threadIdx.x / LANES; }
  static DEVICE int column(int c) { return c * LANES + 4 * (threadIdx.x % LANES); }

  // Each run lies a constant step from the thread's first, which the loads hold as immediates.
  static DEVICE int first() { return row(0) * KEY_SIZE + column(0); }
  static DEVICE constexpr int step(int d, int c) { return d * THREADS * COLUMNS + c * LANES; }

  template <int BYTES>
  DEVICE void ask(const float* own) {
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
#pragma unroll
      for (int c = 0; c < COLUMNS; c += 4) {
        const char* from = reinterpret_cast<const char*>(own + step(d, c));
        const Words<16> words = load<16, BYTES, true>(from, 16);
#pragma unroll
        for (int i = 0; i < 4; ++i) at[d][c + i] = __uint_as_float(words.at[i]);
      }
    }
  }

  DEVICE void store(float* own) const {
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
#pragma unroll
      for (int c = 0; c < COLUMNS; c += 4) {
        const float4 run = {at[d][c], at[d][c + 1], at[d][c + 2], at[d][c + 3]};
        *reinterpret_cast<float4*>(own + step(d, c)) = run;
      }
    }
  }

  static DEVICE void own_columns(float (&to)[COLUMNS], const float* vector) {
#pragma unroll
    for (int c = 0; c < COLUMNS; c += 4) {
      const float4 run = *reinterpret_cast<const float4*>(vector + column(c));
      to[c] = run.x, to[c + 1] = run.y, to[c + 2] = run.z, to[c + 3] = run.w;
    }
  }

  // The new state times the query is found from the old state, so that a row's two sums cross
  // the lanes together. Padding then has its output too, though it leaves the state alone.
  DEVICE void correct(Shared& shared, int t, bool is_padding) {
    float q[COLUMNS], k[COLUMNS], decays[COLUMNS], writes[DEPTH];
    own_columns(q, shared.convolved[t]), own_columns(k, shared.convolved[t] + KEY_AT);
    if constexpr (DECAYS > 1) own_columns(decays, shared.decays[t]);
    const float decay = DECAYS > 1 ? 1.0f : shared.decays[t][0], rate = shared.rates[t];
    const float query_norm = shared.norms[t][0], key_norm = shared.norms[t][1];
    const float product = shared.norms[t][2];
    float outputs[DEPTH];
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
      float by_key = 0.0f, by_query = 0.0f;
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) {
        const float held = DECAYS > 1 ? at[d][c] * decays[c] : at[d][c];
        by_key += held * k[c], by_query += held * q[c];
      }
      by_key = decay * sum_over_lanes<LANES>(by_key);
      by_query = decay * sum_over_lanes<LANES>(by_query);
      writes[d] = rate * key_norm * (shared.convolved[t][VALUE_AT + row(d)] - key_norm * by_key);
      outputs[d] = query_norm * (by_query + writes[d] * product);
    }
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
      const float output = AS_METAL_PADS && is_padding ? 0.0f : outputs[d];
      if (threadIdx.x % LANES == 0) shared.outputs[t][row(d)] = output;
    }
    if (is_padding) return;
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) {
        at[d][c] = at[d][c] * (DECAYS > 1 ? decays[c] : decay) + writes[d] * k[c];
      }
    }
  }

  DEVICE void add(Shared& shared, int t, float skip) {
    float q[COLUMNS], k[COLUMNS], outputs[DEPTH];
    own_columns(q, shared.convolved[t]), own_columns(k, shared.convolved[t] + KEY_AT);
    const float decay = shared.decays[t][0], rate = shared.rates[t];
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
      const float value = shared.convolved[t][VALUE_AT + row(d)], write = rate * value;
      float by_query = 0.0f;
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) {
        at[d][c] = at[d][c] * decay + write * k[c];
        by_query += at[d][c] * q[c];
      }
      outputs[d] = sum_over_lanes<LANES>(by_query) + skip * value;
    }
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
      if (threadIdx.x % LANES == 0) shared.outputs[t][row(d)] = outputs[d];
    }
  }
};

DEVICE float norm_factor(float squares) {
  return inverse_root(squares * (1.0f / NORM_WIDTH) + __uint_as_float(NORM_EPSILON_BITS));
}

// What a team's blocks leave for the last of them: a token's outputs, weighted but not yet normed,
// and then a sector for each block with its sum of squares. The teams' counters come first.
constexpr int TEAMS = WIDTH / NORM_WIDTH, LEFT_FLOATS = WIDTH + SECTOR * (WIDTH / ROWS);

DEVICE float* left_for(float* scratch, Offset token) {
  return scratch + Offset(gridDim.y) * TEAMS * SECTOR + token * LEFT_FLOATS;
}

// A warp norms one token's outputs of a whole team, adding the blocks' sums in a fixed order.
DEVICE void norm_team(const float* left, Element* out, int team, int lane) {
  constexpr int RUNS = cdiv(NORM_WIDTH, 128);
  float4 runs[RUNS];
  float squares = 0.0f;
#pragma unroll
  for (int i = 0; i < RUNS; ++i) {
    runs[i] = read_coherent(left + team * NORM_WIDTH + min(128 * i + 4 * lane, NORM_WIDTH - 4));
  }
  for (int block = lane; block < TEAM; block += 32) {
    squares += read_coherent(left + WIDTH + SECTOR * (team * TEAM + block)).x;
  }
  const float factor = norm_factor(sum_over_lanes<32>(squares));
#pragma unroll
  for (int i = 0; i < RUNS; ++i) {
    if (128 * i + 4 * lane >= NORM_WIDTH) break;
    Element* const to = out + team * NORM_WIDTH + 128 * i + 4 * lane;
    to[0] = to_element(runs[i].x * factor), to[1] = to_element(runs[i].y * factor);
    to[2] = to_element(runs[i].z * factor), to[3] = to_element(runs[i].w * factor);
  }
}

#if THREE_CONVOLUTIONS
#define EACH(Type, name) Type name##_q, Type name##_k, Type name##_v
#define BY_LETTER(name) {name##_q, name##_k, name##_v}
#else
#define EACH(Type, name) Type name
#define BY_LETTER(name) {name, name, name}
#endif

// Each projection's result begins so many bytes into its buffer.
DEVICE const Element* piece(const char* buffer, int start) {
  return reinterpret_cast<const Element*>(buffer + start);
}

KERNEL(THREADS)
KERNEL_NAME(const char* q, const char* k, const char* v, const char* z, const char* a, const char* b,
            const float* old_state, EACH(const Element*, histories), EACH(const Element*, filters),
#if CONV_BIAS
            EACH(const Element*, biases),
#endif
            const char* paddings, const void* a_logs, const void* dt_biases, const void* skips,
            const void* weights, Element* out, float* new_state, EACH(Element*, new_histories),
#if TEAM > 1
            float* scratch,
#endif
            int step_tokens, int padded, int q_at, int k_at, int v_at, int z_at, int a_at, int b_at) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int tokens = MOST_TOKENS == 1 ? 1 : step_tokens, row = blockIdx.x * ROWS;
  const int head = blockIdx.x / (VALUE_SIZE / ROWS), key_head = unsigned(head) / SHARING;
  unsigned padding = 0;
  if (padded) read_global<4, false>(&padding, paddings + 4 * blockIdx.y);
  const Block block = {row - key_head * SHARING * VALUE_SIZE, head, key_head, tokens, int(padding),
                       Offset(blockIdx.y) * tokens};

  Channel channels[cdiv(CHANNELS, THREADS)];
#pragma unroll
  for (int i = 0; i < cdiv(CHANNELS, THREADS); ++i) {
#if CONV_BIAS
    const ByLetter<const Element*> each_bias = BY_LETTER(biases);
#else
    const ByLetter<const Element*> each_bias = {};
#endif
    channels[i].ask(block, min(i * THREADS + int(threadIdx.x), CHANNELS - 1),
                    {piece(q, q_at), piece(k, k_at), piece(v, v_at)}, BY_LETTER(histories),
                    BY_LETTER(filters), each_bias);
  }
  // The last threads have the fewest channels, so they take the decays.
  const int from_last = THREADS - 1 - threadIdx.x;
  Decay decays[cdiv(MOST_TOKENS * DECAYS, THREADS)];
#pragma unroll
  for (int i = 0; i < cdiv(MOST_TOKENS * DECAYS, THREADS); ++i) {
    decays[i].ask(block, i * THREADS + from_last, piece(a, a_at), piece(b, b_at), a_logs, dt_biases);
  }
  const Offset state_at = (Offset(blockIdx.y) * WIDTH + row) * KEY_SIZE + State::first();
  State state;
  // A dense view may start at any element of its buffer.
  if (is_aligned(old_state)) {
    state.ask<16>(old_state + state_at);
  } else {
    state.ask<4>(old_state + state_at);
  }
  // In the end a warp takes a token, and a lane every 32nd of the block's rows.
  constexpr int TURNS = cdiv(MOST_TOKENS, WARPS), OUTPUTS = cdiv(ROWS, 32);
  Pending<> gates[TURNS][OUTPUTS];
  Pending<NORM_IS_FLOAT> weight[OUTPUTS];
  Pending<SKIP_IS_FLOAT> skip;
#pragma unroll
  for (int i = 0; i < OUTPUTS; ++i) {
    if (warp >= tokens) break;
    const int own = min(32 * i + lane, ROWS - 1);
    const int column = Z_START + block.key_head * Z_STRIDE + block.row_in_key_head + own;
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      gates[turn][i].ask(piece(z, z_at), block.token_at(turn * WARPS + warp) * Z_WIDTH + column);
    }
    if constexpr (WITH_NORM) weight[i].ask(weights, (DELTA ? row - head * VALUE_SIZE : row) + own);
  }
  if constexpr (!DELTA) skip.ask(skips, block.head);
#if TEAM > 1
  const int team = blockIdx.x / TEAM;
  Counter* const counter = reinterpret_cast<Counter*>(scratch + (blockIdx.y * TEAMS + team) * SECTOR);
  const Counter seen = threadIdx.x == 0 ? peek(counter) : 0;
#endif

#pragma unroll
  for (int i = 0; i < cdiv(CHANNELS, THREADS); ++i) {
    const int channel = i * THREADS + threadIdx.x;
    const ByLetter<Element*> kept = BY_LETTER(new_histories);
    if (channel < CHANNELS) channels[i].convolve(block, channel, shared, kept.of(channel));
  }
#pragma unroll
  for (int i = 0; i < cdiv(MOST_TOKENS * DECAYS, THREADS); ++i) {
    const int item = i * THREADS + from_last;
    if (item < tokens * DECAYS) decays[i].store(block, item, shared);
  }
  __syncthreads();
  if constexpr (DELTA) {
    for (int t = warp; t < tokens; t += WARPS) store_norms(shared, t, lane);
    __syncthreads();
  }
#if TEAM > 1
  if (threadIdx.x == 0) open_counter(counter, seen);
#endif

#pragma unroll 1
  for (int t = 0; t < tokens; ++t) {
    if constexpr (DELTA) {
      state.correct(shared, t, t < block.padding);
    } else {
      state.add(shared, t, skip);
    }
  }
  if constexpr (TEAM == 1) state.store(new_state + state_at);
  __syncthreads();

#pragma unroll
  for (int turn = 0; turn < TURNS; ++turn) {
    const int t = turn * WARPS + warp;
    if (t >= tokens) break;
    float weighted[OUTPUTS], squares = 0.0f;
#pragma unroll
    for (int i = 0; i < OUTPUTS; ++i) {
      const float output = 32 * i + lane < ROWS ? shared.outputs[t][32 * i + lane] : 0.0f;
      const float gate = gates[turn][i];
      const float gated = output * sigmoid(gate) * (SIGMOID_GATE ? 1.0f : gate);
      squares += DELTA ? output * output : gated * gated;
      weighted[i] = WITH_NORM ? gated * weight[i] : gated;
    }
    if constexpr (WITH_NORM) squares = sum_over_lanes<32>(squares);
#if TEAM > 1
    float* const left = left_for(scratch, block.token + t);
    if (lane < SECTOR) left[WIDTH + SECTOR * blockIdx.x + lane] = squares;
#endif
#pragma unroll
    for (int i = 0; i < OUTPUTS; ++i) {
      if (32 * i + lane >= ROWS) break;
#if TEAM > 1
      left[row + 32 * i + lane] = weighted[i];
#else
      const float normed = WITH_NORM ? weighted[i] * norm_factor(squares) : weighted[i];
      out[(block.token + t) * WIDTH + row + 32 * i + lane] = to_element(normed);
#endif
    }
  }

#if TEAM > 1
  // Arriving waits for the block's earlier writes, so the state is written only afterwards.
  __syncthreads();
  if (threadIdx.x == 0) shared.last = arrives_last(counter, TEAM);
  state.store(new_state + state_at);
  __syncthreads();
  if (!shared.last) return;
  for (int t = warp; t < tokens; t += WARPS) {
    norm_team(left_for(scratch, block.token + t), out + (block.token + t) * WIDTH, team, lane);
  }
#endif
}
