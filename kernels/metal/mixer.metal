// A recurrent layer between its projections: the gated delta rule with DELTA, and else Mamba-2.
// autotune/ops/mixer.py names the arrays.
//
// A threadgroup has ROWS rows of one head's state. It first works out each token's query, key,
// values and gates. Its threads then take a few rows at a time through all the tokens, in registers.
#include "common.h"

namespace autotune {

constant constexpr int WIDTH = VALUE_HEADS * VALUE_SIZE;
constant constexpr int SHARING = VALUE_HEADS / KEY_HEADS;
constant constexpr int KEY_AT = KEY_SIZE;
constant constexpr int VALUE_AT = 2 * KEY_SIZE;
constant constexpr int CHANNELS = VALUE_AT + ROWS;
// So many lanes share a row of the state, and each holds its columns in runs of four.
constant constexpr int LANES = 8;
constant constexpr int COLUMNS = KEY_SIZE / LANES;
constant constexpr int NORM_WIDTH = TEAM * ROWS;
// If a norm spans several threadgroups, a token's outputs are followed by the sum of squares of each.
constant constexpr int OUT_WIDTH = TEAM > 1 ? WIDTH + WIDTH / ROWS : WIDTH;

struct alignas(16) Shared {
  // Each token's query, key and values. A row's output then takes the place of its value.
  float convolved[MOST_TOKENS][CHANNELS];
  float decays[MOST_TOKENS][DECAYS];
  // Beta, or Mamba-2's time step.
  float rates[MOST_TOKENS];
  // What norms the query, what norms the key, and the product of the two as they were convolved.
  float norms[MOST_TOKENS][3];
};

struct Convolution {
  const device T* history;
  const device Filter* filter;
  const device T* bias;
  device T* new_history;
};

// Where a threadgroup's work lies.
struct Work {
  // Its first row among those of all heads, and among those of its key head.
  int row, row_in_key_head;
  int head, key_head;
  long sequence;
  int tokens, padding;
};

METAL_FUNC Work work_of(int group, int sequence, int tokens, int padding) {
  const int row = group * ROWS;
  const int head = row / VALUE_SIZE;
  return Work{row, row % (SHARING * VALUE_SIZE), head, head / SHARING, long(sequence), tokens, padding};
}

METAL_FUNC float logistic(float x) {
  // The exponent is never positive, since fast math assumes that nothing is infinite.
  const float small = metal::precise::exp(-metal::abs(x));
  return (x < 0.0f ? small : 1.0f) / (1.0f + small);
}

METAL_FUNC float sum_over_row(float value) {
  UNROLLED for (int mask = LANES / 2; mask > 0; mask /= 2) {
    value += simd_shuffle_xor(value, ushort(mask));
  }
  return value;
}

// Convolves one channel, which is `own` among the convolution's `channels`.
METAL_FUNC void convolve(threadgroup Shared& shared, Work work, int channel, const device T* x,
                         int width, Convolution arrays, int own, int channels) {
  const long at = work.sequence * (TAPS - 1) * channels + own;
  float window[TAPS], filter[TAPS];
  UNROLLED for (int i = 0; i < TAPS; i++) {
    window[i] = i > 0 ? float(arrays.history[at + (i - 1) * channels]) : 0.0f;
    filter[i] = float(arrays.filter[TAPS_FIRST ? i * channels + own : own * TAPS + i]);
  }
  const float bias = CONV_BIAS ? float(arrays.bias[own]) : 0.0f;
  for (int t = 0; t < work.tokens; t++) {
    UNROLLED for (int i = 1; i < TAPS; i++) {
      window[i - 1] = window[i];
    }
    window[TAPS - 1] = t < work.padding ? 0.0f : float(x[(work.sequence * work.tokens + t) * width]);
    float sum = bias;
    UNROLLED for (int i = 0; i < TAPS; i++) {
      sum += window[i] * filter[i];
    }
    shared.convolved[t][channel] = sum * logistic(sum);
  }
  // Every threadgroup of a key head convolves its query and key, and the first keeps their history.
  if (channel >= VALUE_AT || work.row_in_key_head == 0) {
    UNROLLED for (int i = 1; i < TAPS; i++) {
      arrays.new_history[at + (i - 1) * channels] = T(window[i]);
    }
  }
}

METAL_FUNC void convolve_all(threadgroup Shared& shared, Work work, const device T* q,
                             const device T* k, const device T* v, Convolution of_q,
                             Convolution of_k, Convolution of_v, int index) {
  const int head = work.key_head;
  for (int channel = index; channel < CHANNELS; channel += THREADS) {
    if (channel < KEY_AT) {
      convolve(shared, work, channel, q + Q_START + head * Q_STRIDE + channel, Q_WIDTH, of_q,
               Q_CHANNEL + head * KEY_SIZE + channel, Q_CHANNELS);
    } else if (channel < VALUE_AT) {
      const int i = channel - KEY_AT;
      convolve(shared, work, channel, k + K_START + head * K_STRIDE + i, K_WIDTH, of_k,
               K_CHANNEL + head * KEY_SIZE + i, K_CHANNELS);
    } else {
      const int i = channel - VALUE_AT;
      convolve(shared, work, channel, v + V_START + head * V_STRIDE + work.row_in_key_head + i,
               V_WIDTH, of_v, V_CHANNEL + work.row + i, V_CHANNELS);
    }
  }
}

// `Biases` is a pointer of any float type, in either address space.
template <typename Biases>
METAL_FUNC void store_decays(threadgroup Shared& shared, Work work, const device T* a,
                             const device T* b, float a_log, Biases dt_bias, int index) {
  const int own = work.head % SHARING;
  for (int item = index; item < work.tokens * DECAYS; item += THREADS) {
    const int t = item / DECAYS;
    const int element = item % DECAYS;
    const long token = work.sequence * work.tokens + t;
    const int column = A_START + work.key_head * A_STRIDE + own * DECAYS + element;
    const float x = float(a[token * A_WIDTH + column]) + float(dt_bias[work.head * DECAYS + element]);
    // Adding 1 would lose most of a small term, so that takes the logarithm's series.
    const float small = metal::precise::exp(-metal::abs(x));
    const float series = small * (1.0f - small * (0.5f - small * (1.0f / 3.0f - 0.25f * small)));
    float step = metal::fmax(x, 0.0f) + (small < 0.03f ? series : metal::precise::log(1.0f + small));
    if (!DELTA) {
      step = metal::fmin(metal::fmax(step, LEAST_DT), MOST_DT);
      step = t < work.padding && !AS_METAL_PADS ? 0.0f : step;
    }
    shared.decays[t][element] = metal::precise::exp(-metal::precise::exp(a_log) * step);
    if (element == 0) {
      const long at = token * B_WIDTH + B_START + work.key_head * B_STRIDE + own;
      shared.rates[t] = DELTA ? logistic(float(b[at])) : step;
    }
  }
}

// A simdgroup takes a token. The norms are scalars, so they are applied to sums and not to elements.
METAL_FUNC void store_norms(threadgroup Shared& shared, int tokens, int simd, int lane) {
  for (int t = simd; t < tokens; t += SIMDGROUPS) {
    float queries = 0.0f, keys = 0.0f, product = 0.0f;
    UNROLLED for (int i = 0; i < KEY_SIZE; i += 32) {
      const float q = shared.convolved[t][i + lane];
      const float k = shared.convolved[t][KEY_AT + i + lane];
      queries += q * q;
      keys += k * k;
      product += q * k;
    }
    queries = simd_sum(queries);
    keys = simd_sum(keys);
    product = simd_sum(product);
    if (lane == 0) {
      const float share = 1.0f / float(KEY_SIZE);
      shared.norms[t][0] = metal::precise::rsqrt(queries * share + KEY_EPSILON) * share;
      shared.norms[t][1] = metal::precise::rsqrt(keys * share + KEY_EPSILON) * KEY_SCALE;
      shared.norms[t][2] = product;
    }
  }
}

// A lane's columns of a vector in threadgroup memory. `first` is the lane's first column.
METAL_FUNC void own_columns(thread float* to, const threadgroup float* first) {
  UNROLLED for (int c = 0; c < COLUMNS; c += 4) {
    const float4 run = *(const threadgroup float4*)(first + c * LANES);
    UNROLLED for (int i = 0; i < 4; i++) {
      to[c + i] = run[i];
    }
  }
}

// Takes a lane's columns of one row through a token, and gives the row's output.
METAL_FUNC float advance_row(thread float* state, const thread float* q, const thread float* k,
                             const thread float* decays, const threadgroup Shared& shared, int t,
                             float value, float skip, bool is_padding) {
  float by_key = 0.0f, by_query = 0.0f;
  if (!DELTA) {
    const float added = shared.rates[t] * value;
    UNROLLED for (int c = 0; c < COLUMNS; c++) {
      state[c] = state[c] * decays[0] + added * k[c];
      by_query += state[c] * q[c];
    }
    return sum_over_row(by_query) + skip * value;
  }
  // The new state times the query is found from the old state, so that a row's two sums cross the
  // lanes together. Padding then has its output too, though it leaves the state alone.
  UNROLLED for (int c = 0; c < COLUMNS; c++) {
    const float held = DECAYS > 1 ? state[c] * decays[c] : state[c];
    by_key += held * k[c];
    by_query += held * q[c];
  }
  const float decay = DECAYS > 1 ? 1.0f : decays[0];
  const float key_norm = shared.norms[t][1];
  by_key = decay * sum_over_row(by_key);
  by_query = decay * sum_over_row(by_query);
  const float added = shared.rates[t] * key_norm * (value - key_norm * by_key);
  if (!is_padding) {
    UNROLLED for (int c = 0; c < COLUMNS; c++) {
      state[c] = state[c] * decays[DECAYS > 1 ? c : 0] + added * k[c];
    }
  }
  const float output = shared.norms[t][0] * (by_query + added * shared.norms[t][2]);
  return AS_METAL_PADS && is_padding ? 0.0f : output;
}

METAL_FUNC void recur(threadgroup Shared& shared, Work work, const device float* old_state,
                      device float* new_state, float skip, int index) {
  const int column = 4 * (index % LANES);
  const long first = (work.sequence * WIDTH + work.row) * KEY_SIZE + column;
  const bool aligned = is_aligned(old_state, 16);
  for (int row = index / LANES * DEPTH; row < ROWS; row += THREADS / LANES * DEPTH) {
    float state[DEPTH][COLUMNS];
    UNROLLED for (int d = 0; d < DEPTH; d++) {
      UNROLLED for (int c = 0; c < COLUMNS; c += 4) {
        const device float* run = old_state + first + (row + d) * KEY_SIZE + c * LANES;
        if (aligned) {
          fetch<float, 4, 4>(&state[d][c], run);
        } else {
          fetch<float, 4, 1>(&state[d][c], run);
        }
      }
    }
    for (int t = 0; t < work.tokens; t++) {
      float q[COLUMNS], k[COLUMNS], decays[COLUMNS];
      own_columns(q, &shared.convolved[t][column]);
      own_columns(k, &shared.convolved[t][KEY_AT + column]);
      if constexpr (DECAYS > 1) {
        own_columns(decays, &shared.decays[t][0] + column);
      } else {
        decays[0] = shared.decays[t][0];
      }
      UNROLLED for (int d = 0; d < DEPTH; d++) {
        // Only the row's first lane touches its value, so that it can be replaced with no barrier.
        threadgroup float* slot = &shared.convolved[t][VALUE_AT + row + d];
        const float value = simd_shuffle(column == 0 ? *slot : 0.0f, ushort(index % 32 / LANES * LANES));
        const float output = advance_row(state[d], q, k, decays, shared, t, value, skip, t < work.padding);
        if (column == 0) {
          *slot = output;
        }
      }
    }
    UNROLLED for (int d = 0; d < DEPTH; d++) {
      UNROLLED for (int c = 0; c < COLUMNS; c += 4) {
        const float4 run = float4(state[d][c], state[d][c + 1], state[d][c + 2], state[d][c + 3]);
        *(device float4*)(new_state + first + (row + d) * KEY_SIZE + c * LANES) = run;
      }
    }
  }
}

METAL_FUNC float norm_factor(float squares) {
  return metal::precise::rsqrt(squares / float(NORM_WIDTH) + NORM_EPSILON);
}

// A simdgroup gates and norms a token's outputs. `Weights` is a pointer, as `Biases` is.
template <typename Weights>
METAL_FUNC void finish(const threadgroup Shared& shared, Work work, const device T* z,
                       Weights weights, device Output* out, int simd, int lane) {
  constexpr int OUTPUTS = (ROWS + 31) / 32;
  for (int t = simd; t < work.tokens; t += SIMDGROUPS) {
    const long token = work.sequence * work.tokens + t;
    const long gates = token * Z_WIDTH + Z_START + work.key_head * Z_STRIDE + work.row_in_key_head;
    float weighted[OUTPUTS];
    float squares = 0.0f;
    UNROLLED for (int i = 0; i < OUTPUTS; i++) {
      const int own = metal::min(32 * i + lane, ROWS - 1);
      const float output = 32 * i + lane < ROWS ? shared.convolved[t][VALUE_AT + own] : 0.0f;
      const float gate = float(z[gates + own]);
      const float gated = output * logistic(gate) * (SIGMOID_GATE ? 1.0f : gate);
      const int place = (DELTA ? work.row % VALUE_SIZE : work.row) + own;
      squares += DELTA ? output * output : gated * gated;
      weighted[i] = WITH_NORM ? gated * float(weights[place]) : gated;
    }
    squares = simd_sum(squares);
    const float factor = WITH_NORM && TEAM == 1 ? norm_factor(squares) : 1.0f;
    UNROLLED for (int i = 0; i < OUTPUTS; i++) {
      if (32 * i + lane < ROWS) {
        out[token * OUT_WIDTH + work.row + 32 * i + lane] = Output(weighted[i] * factor);
      }
    }
    if (TEAM > 1 && lane == 0) {
      out[token * OUT_WIDTH + WIDTH + work.row / ROWS] = Output(squares);
    }
  }
}

// The second launch. A threadgroup norms one token's outputs of a whole team.
METAL_FUNC void norm_team(const device float* left, device T* out, int team, long token, int index) {
  float squares = 0.0f;
  for (int member = 0; member < TEAM; member++) {
    squares += left[token * OUT_WIDTH + WIDTH + team * TEAM + member];
  }
  const float factor = norm_factor(squares);
  for (int i = team * NORM_WIDTH + index; i < (team + 1) * NORM_WIDTH; i += THREADS) {
    out[token * WIDTH + i] = T(left[token * OUT_WIDTH + i] * factor);
  }
}

} // namespace autotune
