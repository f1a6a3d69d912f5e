// Reads a cache where it lies, a tile of keys at a time, into rows of halves in shared memory.
#pragma once
#include "unpack.cuh"

constexpr int THREADS = 32 * ROW_WARPS * KEY_WARPS * VALUE_WARPS;
constexpr int TILE = KEY_WARPS * WARP_KEYS;

// A code, read as a bfloat16, is itself times 2^-133. To be unpacked by one multiplication, an
// element is left 2^SHRINK times too small, which is still far from either end of the type's range.
constexpr int SHRINK = QUANTIZED && BFLOAT16 ? 64 : 0;
constexpr float REGROWTH = SHRINK ? 0x1p64f : 1.0f;

// The tensor cores take 16 elements at once.
DEVICE constexpr int padded(int width) {
  return 16 * cdiv(width, 16);
}

// An odd number of 16-byte pieces in a row puts any eight rows in different banks.
DEVICE constexpr int row_pitch(int width) {
  return 2 * padded(width) + 16;
}

#if WGMMA
// A tile is cut into slabs of 128 bytes a row, whose pieces are swizzled as wgmma wants them.
constexpr int SLAB_BYTES = 128 * TILE, TILE_ALIGNMENT = 1024;

struct SwizzledRow {
  char* first;
  unsigned flip;

  DEVICE char* operator+(unsigned byte) const {
    return first + byte / 128 * SLAB_BYTES + (byte % 128 ^ flip);
  }
};

template <int WIDTH>
DEVICE SwizzledRow tile_row(char* tile, unsigned row) {
  return {tile + 128 * row, row % 8 * 16};
}
#else
constexpr int TILE_ALIGNMENT = 16;

template <int WIDTH>
DEVICE char* tile_row(char* tile, int row) {
  return tile + row * row_pitch(WIDTH);
}
#endif

// The positions that hold keys. In a ring, position 0 lies in slot `oldest`.
struct Span {
  int begin, end, oldest, capacity;

  DEVICE int slot(int position) const {
    const int turned = position + oldest;
    return turned < capacity ? turned : turned - capacity;
  }

  DEVICE int position(int slot) const { return slot - oldest + (slot < oldest ? capacity : 0); }

  // Whether the tile from `first` on is full, and does not wrap, as most are.
  DEVICE bool runs_straight(int first) const {
    return first + TILE <= end && slot(first) + TILE <= capacity;
  }

  // Of the tile from `first` on. A warp with no key before the end reads nothing.
  DEVICE int rows_read(int first) const {
    return min(TILE, end - first + WARP_KEYS - 1 & -WARP_KEYS);
  }
};

// One head's rows of an array, with the bytes from each row and each item to the next.
struct Rows {
  const char* first;
  Offset pitch, step;

  DEVICE bool in_whole_pieces(int item_bytes) const {
    return step == item_bytes && pitch % 16 == 0 && is_aligned(first);
  }
};

// MLX tells a precompiled kernel no strides. So with STRIDED each array comes with four views,
// each of the next item along one axis, and a stride is the difference of two addresses.
#if STRIDED
#define CACHE_ARRAY(a) \
  const char *a, const char *a##_batch, const char *a##_head, const char *a##_key, const char *a##_item
#define ROWS_OF(a, ITEMS, ITEM_BYTES) \
  Rows{a + (a##_batch - a) * batch + (a##_head - a) * head, a##_key - a, a##_item - a}
#else
#define CACHE_ARRAY(a) const char* a
#define ROWS_OF(a, ITEMS, ITEM_BYTES)                                           \
  Rows{a + (Offset(batch) * KV_HEADS + head) * capacity * (ITEMS) * ITEM_BYTES, \
       (ITEMS) * ITEM_BYTES, ITEM_BYTES}
#endif

// 16 bytes of a row whose items are apart or misaligned.
template <int ITEM_BYTES>
DEVICE Words<16> gather_piece(const char* from, Offset step) {
  Words<16> piece = {};
#pragma unroll
  for (int byte = 0; byte < 16; byte += ITEM_BYTES, from += step) {
    unsigned item;
    read_global<ITEM_BYTES, false>(&item, from);
    piece.at[byte / 4] |= item << byte % 4 * 8;
  }
  return piece;
}

DEVICE void store_piece(char* to, const Words<16>& piece) {
  *reinterpret_cast<uint4*>(to) = {piece.at[0], piece.at[1], piece.at[2], piece.at[3]};
}

// Eight lanes share each row, so that together they read whole lines of 128 bytes.
template <class Visit>
DEVICE void each_row(int count, Visit visit) {
#pragma unroll 1
  for (int row = threadIdx.x / 8; row < count; row += THREADS / 8) visit(row);
}

// The same for up to MOST rows that are to be copied, with `whole` as a constant: the usual case
// becomes straight code, and the rare one a short loop.
template <int MOST, class Visit>
DEVICE void each_row(int count, bool whole, Visit visit) {
  if (!whole) return each_row(count, [&](int row) { visit(row, false); });
#pragma unroll 4
  for (int down = 0; down < MOST; down += THREADS / 8) {
    const int row = down + threadIdx.x / 8;
    if (row < count) visit(row, true);
  }
}

template <int WIDTH, class Visit>
DEVICE void each_piece(Visit visit) {
#pragma unroll
  for (int line = 0; line < 2 * WIDTH; line += 128) {
    const int byte = line + threadIdx.x % 8 * 16;
    if (line + 128 <= 2 * WIDTH || byte < 2 * WIDTH) visit(byte);
  }
}

// Starts copying a row to shared memory. One that is not `present` becomes zeros, and is not read.
template <int WIDTH, class Row>
DEVICE void copy_row(Row to, const char* from, bool present, bool whole, Offset step = 2) {
  if (whole) {
    return each_piece<padded(WIDTH)>([&](int byte) {
      copy_async<16>(to + byte, from + byte, present && (WIDTH % 16 == 0 || byte < 2 * WIDTH));
    });
  }
#pragma unroll 1
  for (int item = threadIdx.x % 8; item < padded(WIDTH); item += 8) {
    unsigned bits = 0;
    if (present && item < WIDTH) read_global<2, false>(&bits, from + item * step);
    *reinterpret_cast<Element*>(to + 2 * item) = bits;
  }
}

template <int WIDTH, class Row>
DEVICE void move_row(Row to, const char* from) {
  each_piece<WIDTH>([&](int byte) {
    *reinterpret_cast<uint4*>(to + byte) = *reinterpret_cast<const uint4*>(from + byte);
  });
}

#if BITS == 0
#define CACHE_INPUTS(a) CACHE_ARRAY(a)
#define CACHE_OF(a, WIDTH) {ROWS_OF(a, WIDTH, 2)}

// Keys or values. A tile is asked for with `fetch`, and is whole after `land` and a barrier.
// Halves go straight to shared memory, so they need only be waited for.
template <int WIDTH>
struct Cache {
  Rows rows;

  DEVICE void fetch(char* tile, const Span& span, int first) {
    const bool whole = rows.in_whole_pieces(2);
    each_row<TILE>(span.rows_read(first), whole, [&](int i, bool whole) {
      const char* from = rows.first + span.slot(first + i) * rows.pitch;
      copy_row<WIDTH>(tile_row<WIDTH>(tile, i), from, first + i < span.end, whole, rows.step);
    });
  }

  DEVICE void land(char*) const {}
};
#else
#define CACHE_INPUTS(a) CACHE_ARRAY(a), CACHE_ARRAY(a##_scales), CACHE_ARRAY(a##_biases)
#define CACHE_OF(a, WIDTH)                                                        \
  {ROWS_OF(a, WIDTH * BITS / 32, 4), ROWS_OF(a##_scales, WIDTH / GROUP_SIZE, 2), \
   ROWS_OF(a##_biases, WIDTH / GROUP_SIZE, 2)}

// A packed tile waits in registers, and is unpacked once for all the warps that will read it.
template <int WIDTH>
struct Cache {
  // A thread takes a stretch of runs from one row, which share a scale and most of an address.
  static constexpr unsigned STRETCH = least(GROUP_SIZE, 2 * RUN), RUNS = STRETCH / RUN;
  static constexpr unsigned DOWN = least(STRETCH / 8, 8);
  static constexpr unsigned ACROSS = WIDTH / STRETCH, TURNS = cdiv(TILE * ACROSS, THREADS);
  Rows codes, scales, biases;
  Run runs[TURNS][RUNS];
  unsigned scale[TURNS], bias[TURNS];

  // Neighbouring lanes take as few rows as lets their stores fall in different banks.
  static DEVICE bool locate(unsigned turn, int& row, int& column) {
    const unsigned index = threadIdx.x + turn * THREADS;
    row = index / (DOWN * ACROSS) * DOWN + index % DOWN, column = index / DOWN % ACROSS * STRETCH;
    return TILE * ACROSS % THREADS == 0 || index < TILE * ACROSS;
  }

  // Where a stretch's codes, scale and bias lie.
  struct Places {
    const char *codes, *scale, *bias;
  };

  DEVICE Places find(int slot, int column) const {
    const int group = column / GROUP_SIZE;
    return {codes.first + slot * codes.pitch + column * BITS / 32 * codes.step,
            scales.first + slot * scales.pitch + group * scales.step,
            biases.first + slot * biases.pitch + group * biases.step};
  }

  DEVICE void read(int turn, const Places& from, bool whole) {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      runs[turn][run] = whole ? load<16, 16>(from.codes + 16 * run, 16)
                              : gather_piece<4>(from.codes + 4 * run * codes.step, codes.step);
    }
    read_global<2, false>(&scale[turn], from.scale);
    read_global<2, false>(&bias[turn], from.bias);
  }

  // Past the span its last key is read again, and will have no weight.
  DEVICE void fetch(char*, const Span& span, int first) {
    constexpr bool EVEN = THREADS % (DOWN * ACROSS) == 0 && TILE * ACROSS % THREADS == 0;
    constexpr int APART = THREADS / ACROSS;
    const bool whole = codes.in_whole_pieces(4);
    int row, column;
    if (EVEN && whole && span.runs_straight(first)) {
      locate(0, row, column);
      Places from = find(span.slot(first) + row, column);
#pragma unroll
      for (int turn = 0; turn < TURNS; ++turn) {
        read(turn, from, true);
        from.codes += APART * codes.pitch;
        from.scale += APART * scales.pitch, from.bias += APART * biases.pitch;
      }
      return;
    }
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      if (!locate(turn, row, column)) continue;
      read(turn, find(span.slot(min(first + row, span.end - 1)), column), whole);
    }
  }

  DEVICE unsigned unpack(int turn, int item) const {
    const unsigned both_scales = scale[turn] * BOTH, both_biases = bias[turn] * BOTH;
    const unsigned pair = code_pair(runs[turn][item / RUN], item % RUN / 2);
    if constexpr (SHRINK == 0) return scaled_pair(pair, half_scaling(both_scales, both_biases));
    return fma_halves(pair, fma_halves(both_scales, power_of_two(133 - SHRINK), MINUS_ZERO),
                      fma_halves(both_biases, power_of_two(-SHRINK), MINUS_ZERO));
  }

  DEVICE void land(char* tile) const {
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      int row, column;
      if (!locate(turn, row, column)) continue;
#pragma unroll
      for (int item = 0; item < STRETCH; item += 8) {
        Words<16> halves;
#pragma unroll
        for (int i = 0; i < 4; ++i) halves.at[i] = unpack(turn, item + 2 * i);
        store_piece(tile_row<WIDTH>(tile, row) + 2 * (column + item), halves);
      }
    }
  }
};
#endif
