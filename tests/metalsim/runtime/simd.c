// The functions that the lanes of a simdgroup carry out together.
#include <math.h>
#include <string.h>

#include "runtime.h"

#define EACH_ACTIVE(i)                \
  for (int i = 0; i < SIM_LANES; i++) \
    if (lanes[i])

EXPORT int sim_lane(void) { return current->position.lane; }

static void barrier(Thread* lanes[]) {
  order_simdgroup(current->position.simdgroup, *(int*)current->request);
}

EXPORT void sim_simdgroup_barrier(int fences) { wait_for_lanes(barrier, &fences); }

typedef struct {
  void* value;
  int size, source;
  char given[32];
} Shuffle;

static void shuffle(Thread* lanes[]) {
  EACH_ACTIVE (i) {
    Shuffle* mine = lanes[i]->request;
    if (mine->source < SIM_LANES && lanes[mine->source]) {
      memcpy(mine->value, ((Shuffle*)lanes[mine->source]->request)->given, mine->size);
    } else {
      // Undefined in Metal, and harmless unless it is used.
      memset(mine->value, 0xff, mine->size);
    }
  }
}

static int source_lane(enum SimSource source, int lane, int operand) {
  switch (source) {
    case SIM_LANE: return operand;
    case SIM_DOWN: return lane + operand < SIM_LANES ? lane + operand : lane;
    case SIM_UP: return lane >= operand ? lane - operand : lane;
    case SIM_XOR: return lane ^ operand;
    case SIM_ROTATE_DOWN: return (lane + operand) & (SIM_LANES - 1);
    case SIM_ROTATE_UP: return (lane - operand) & (SIM_LANES - 1);
  }
}

EXPORT void sim_shuffle(void* value, int size, enum SimSource source, int operand) {
  Shuffle request = {value, size, source_lane(source, current->position.lane, operand)};
  memcpy(request.given, value, size);
  wait_for_lanes(shuffle, &request);
}

// A double holds every float and every 32-bit integer.
typedef struct {
  double value;
  enum SimOperator op;
  enum SimSpan span;
  bool integer;
} Reduction;

static double combine(const Reduction* how, double a, double b) {
  if (how->op == SIM_MAX) return fmax(a, b);
  if (how->op == SIM_MIN) return fmin(a, b);
  if (!how->integer) return how->op == SIM_SUM ? (float)a + (float)b : (float)a * (float)b;
  uint32_t left = (int64_t)a, right = (int64_t)b;
  return how->op == SIM_SUM ? left + right : left * right;
}

// Combines the active lanes from start up to end, as a tree.
static double fold(const Reduction* how, Thread* lanes[], int start, int end) {
  static const double identities[] = {0, 1, -INFINITY, INFINITY};
  if (end - start > 1) {
    int middle = (start + end) / 2;
    return combine(how, fold(how, lanes, start, middle), fold(how, lanes, middle, end));
  }
  if (start == end || !lanes[start]) return identities[how->op];
  return ((Reduction*)lanes[start]->request)->value;
}

static void reduce(Thread* lanes[]) {
  const Reduction* how = current->request;
  double results[SIM_LANES], all = fold(how, lanes, 0, SIM_LANES);
  EACH_ACTIVE (i) {
    switch (how->span) {
      case SIM_ALL: results[i] = all; break;
      case SIM_INCLUSIVE: results[i] = fold(how, lanes, 0, i + 1); break;
      case SIM_EXCLUSIVE: results[i] = fold(how, lanes, 0, i); break;
      case SIM_QUAD: results[i] = fold(how, lanes, i / 4 * 4, i / 4 * 4 + 4); break;
    }
  }
  EACH_ACTIVE (i) ((Reduction*)lanes[i]->request)->value = results[i];
}

EXPORT float sim_reduce_float(float value, enum SimOperator op, enum SimSpan span) {
  Reduction request = {value, op, span, false};
  wait_for_lanes(reduce, &request);
  return request.value;
}

EXPORT long sim_reduce_integer(long value, enum SimOperator op, enum SimSpan span) {
  Reduction request = {value, op, span, true};
  wait_for_lanes(reduce, &request);
  return request.value;
}

// The layout that MLX's steel kernels assume: each quad of lanes holds a 2x4 block.
static int matrix_position(int lane) {
  int row = lane / 16 * 4 + lane / 2 % 4, column = lane / 8 % 2 * 4 + lane % 2 * 2;
  return 8 * row + column;
}

EXPORT int sim_matrix_position(void) { return matrix_position(current->position.lane); }

static void require_all(Thread* lanes[]) {
  for (int i = 0; i < SIM_LANES; i++) {
    if (lanes[i]) continue;
    fail_at(&current->waiting_at, "divergence", "lane %d misses a simdgroup matrix operation", i);
  }
}

static void matrix_access(Thread* lanes[]) {
  require_all(lanes);
  EACH_ACTIVE (i) {
    if (memcmp(lanes[i]->request, current->request, 2 * sizeof(size_t)) == 0) continue;
    fail_at(&current->waiting_at, "divergence", "lane %d gives another address or stride", i);
  }
}

EXPORT void sim_matrix_access(size_t address, size_t stride) {
  size_t request[] = {address, stride};
  wait_for_lanes(matrix_access, request);
}

static void matrix_multiply(Thread* lanes[]) {
  require_all(lanes);
  float a[64], b[64];
  EACH_ACTIVE (i) {
    const float* pairs = lanes[i]->request;
    memcpy(a + matrix_position(i), pairs, 2 * sizeof *pairs);
    memcpy(b + matrix_position(i), pairs + 2, 2 * sizeof *pairs);
  }
  EACH_ACTIVE (i) {
    float* sums = (float*)lanes[i]->request + 4;
    int row = matrix_position(i) / 8, column = matrix_position(i) % 8;
    for (int k = 0; k < 8; k++) {
      sums[0] = __builtin_fmaf(a[8 * row + k], b[8 * k + column], sums[0]);
      sums[1] = __builtin_fmaf(a[8 * row + k], b[8 * k + column + 1], sums[1]);
    }
  }
}

EXPORT void sim_matrix_multiply(float* pairs) { wait_for_lanes(matrix_multiply, pairs); }

// Relaxed precision keeps 10 bits of a mantissa, which is all that a half or a bfloat has.
static float relaxed(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  if (!isnan(value)) bits = (bits + 0x1000) & ~0x1fffu;
  memcpy(&value, &bits, sizeof bits);
  return value;
}

static void tensor_multiply(Thread* lanes[]) {
  require_all(lanes);
  float a[16][16], b[2][16][16];
  EACH_ACTIVE (i) {
    const SimTensorProduct* mine = lanes[i]->request;
    for (int e = 0; e < 16; e++) {
      int line = mine->positions[e % 8] / 16, offset = mine->positions[e % 8] % 16;
      *(mine->transpose_left ? &a[offset][line] : &a[line][offset]) = relaxed(mine->left[e % 8]);
      *(mine->transpose_right ? &b[e / 8][offset][line] : &b[e / 8][line][offset]) =
          relaxed(mine->right[e]);
    }
  }
  EACH_ACTIVE (i) {
    SimTensorProduct* mine = lanes[i]->request;
    for (int e = 0; e < 16; e++) {
      int row = mine->positions[e % 8] / 16, column = mine->positions[e % 8] % 16;
      for (int k = 0; k < 16; k++) {
        mine->sums[e] = __builtin_fmaf(a[row][k], b[e / 8][k][column], mine->sums[e]);
      }
    }
  }
}

EXPORT void sim_tensor_multiply(SimTensorProduct* product) {
  wait_for_lanes(tensor_multiply, product);
}
