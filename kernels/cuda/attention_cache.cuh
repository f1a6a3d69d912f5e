// Reads a cache where it lies, a tile of keys at a time, into rows of halves in shared memory.
#pragma once
#include "unpack.cuh"

constexpr int THREADS = 32 * ROW_WARPS * KEY_WARPS * VALUE_WARPS;
constexpr int TILE = KEY_WARPS * WARP_KEYS;

// The tensor cores take 16 elements at once. An odd number of 16-byte pieces in a row puts any
// eight rows in different banks.
DEVICE constexpr int row_pitch(int width) {
  return 32 * cdiv(width, 16) + 16;
}

// The positions that one block reads. In a ring, position 0 lies in slot `oldest`.
struct Span {
  int begin, end, oldest, capacity;

  DEVICE int slot(int position) const {
    const int turned = position + oldest;
    return turned < capacity ? turned : turned - capacity;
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
  Rows{a + (Offset(batch) * kv_heads + head) * capacity * (ITEMS) * ITEM_BYTES, \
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

// Starts copying COUNT rows from position `first` on. Rows past the span become zeros, whatever
// the cache holds there.
template <int COUNT, int WIDTH>
DEVICE void copy_rows(char* to, const Rows& rows, const Span& span, int first) {
  constexpr unsigned PIECES = 2 * cdiv(WIDTH, 16), PITCH = row_pitch(WIDTH);
  const bool whole = rows.in_whole_pieces(2);
  const int slot = span.slot(first);
  // Most tiles are full and do not wrap, and then a thread's pieces are evenly spaced.
  if constexpr (WIDTH % 16 == 0 && THREADS % PIECES == 0 && COUNT * PIECES % THREADS == 0) {
    if (whole && first + COUNT <= span.end && slot + COUNT <= span.capacity) {
      constexpr int APART = THREADS / PIECES;
      const int row = threadIdx.x / PIECES, byte = threadIdx.x % PIECES * 16;
      const char* from = rows.first + (slot + row) * rows.pitch + byte;
#pragma unroll
      for (int down = 0; down < COUNT; down += APART, from += APART * rows.pitch) {
        copy_async<16>(to + (row + down) * PITCH + byte, from, true);
      }
      return;
    }
  }
#pragma unroll 1
  for (unsigned index = threadIdx.x; index < COUNT * PIECES; index += THREADS) {
    const int row = index / PIECES, piece = index % PIECES;
    const char* from = rows.first + span.slot(first + row) * rows.pitch;
    char* place = to + row * PITCH + 16 * piece;
    if (first + row >= span.end || 8 * piece >= WIDTH) {
      store_piece(place, {});
    } else if (whole) {
      copy_async<16>(place, from + 16 * piece, true);
    } else {
      store_piece(place, gather_piece<2>(from + 8 * piece * rows.step, rows.step));
    }
  }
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
    copy_rows<TILE, WIDTH>(tile, rows, span, first);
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
  static constexpr unsigned STRETCH = least(GROUP_SIZE, 64), RUNS = STRETCH / RUN;
  static constexpr unsigned ACROSS = WIDTH / STRETCH, TURNS = cdiv(TILE * ACROSS, THREADS);
  Rows codes, scales, biases;
  Run runs[TURNS][RUNS];
  unsigned scale[TURNS], bias[TURNS];

  // Eight neighbouring lanes take eight rows, so that their stores fall in different banks.
  static DEVICE bool locate(unsigned turn, int& row, int& column) {
    const unsigned index = threadIdx.x + turn * THREADS;
    row = index / (8 * ACROSS) * 8 + index % 8, column = index / 8 % ACROSS * STRETCH;
    return TILE * ACROSS % THREADS == 0 || index < TILE * ACROSS;
  }

  // Past the span its last key is read again, and will have no weight.
  DEVICE void fetch(char*, const Span& span, int first) {
    const bool whole = codes.in_whole_pieces(4);
#pragma unroll
    for (unsigned turn = 0; turn < TURNS; ++turn) {
      int row, column;
      if (!locate(turn, row, column)) continue;
      const int slot = span.slot(min(first + row, span.end - 1)), group = column / GROUP_SIZE;
      const char* from = codes.first + slot * codes.pitch + column * BITS / 32 * codes.step;
      if (whole) {
#pragma unroll
        for (int run = 0; run < RUNS; ++run) runs[turn][run] = load<16, 16>(from + 16 * run, 16);
      } else {
#pragma unroll
        for (int run = 0; run < RUNS; ++run, from += 4 * codes.step) {
          runs[turn][run] = gather_piece<4>(from, codes.step);
        }
      }
      read_global<2, false>(&scale[turn], scales.first + slot * scales.pitch + group * scales.step);
      read_global<2, false>(&bias[turn], biases.first + slot * biases.pitch + group * biases.step);
    }
  }

  DEVICE void land(char* tile) const {
#pragma unroll
    for (unsigned turn = 0; turn < TURNS; ++turn) {
      int row, column;
      if (!locate(turn, row, column)) continue;
      const HalfScaling scaling = half_scaling(scale[turn] * BOTH, bias[turn] * BOTH);
#pragma unroll
      for (int item = 0; item < STRETCH; item += 8) {
        Words<16> halves;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          halves.at[i] = weight_pair(runs[turn][item / RUN], item % RUN / 2 + i, scaling);
        }
        store_piece(tile + row * row_pitch(WIDTH) + 2 * (column + item), halves);
      }
    }
  }
};
#endif
