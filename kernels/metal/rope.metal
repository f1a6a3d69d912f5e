// Norms and rotates the heads of queries and keys, and puts heads before tokens. A simdgroup takes
// one head of one token, and each lane a pair of its elements at a time.
namespace autotune {

struct Side {
  const device T* x;
  const device T* norm;
  device T* out;
};

METAL_FUNC float normed(const device T* x, const device T* norm, int i, float inverse) {
  return NORM ? float(x[i]) * inverse * float(norm[i]) : float(x[i]);
}

// `offset_step` is 1 where each sequence has an offset of its own, and otherwise 0.
METAL_FUNC void rotate(Side queries, Side keys, const device int* offsets, const device float* freqs,
                       int tokens, int length, int offset_step, int index, int lane) {
  const int token = index / (HEADS + KV_HEADS), slot = index % (HEADS + KV_HEADS);
  if (token >= tokens) {
    return;
  }
  const bool key = slot >= HEADS;
  const Side side = key ? keys : queries;
  const int heads = key ? KV_HEADS : HEADS, head = key ? slot - HEADS : slot;
  const int sequence = token / length, step = token % length;
  const device T* x = side.x + (long(token) * heads + head) * HEAD_SIZE;
  device T* out = side.out + ((long(sequence) * heads + head) * length + step) * HEAD_SIZE;

  float inverse = 0.0f;
  if (NORM) {
    float squares = 0.0f;
    for (int i = lane; i < HEAD_SIZE; i += 32) {
      squares += float(x[i]) * float(x[i]);
    }
    inverse = metal::precise::rsqrt(simd_sum(squares) / float(HEAD_SIZE) + EPSILON);
  }

  const float position = float(offsets[sequence * offset_step] + step);
  for (int pair = lane; pair < DIMS / 2; pair += 32) {
    const int first = TRADITIONAL ? 2 * pair : pair, second = first + (TRADITIONAL ? 1 : DIMS / 2);
    const float a = normed(x, side.norm, first, inverse), b = normed(x, side.norm, second, inverse);
    const float angle = position / freqs[pair];
    const float sine = metal::precise::sin(angle), cosine = metal::precise::cos(angle);
    out[first] = T(a * cosine - b * sine);
    out[second] = T(a * sine + b * cosine);
  }
  for (int i = DIMS + lane; i < HEAD_SIZE; i += 32) {
    out[i] = T(normed(x, side.norm, i, inverse));
  }
}

} // namespace autotune
