// A panel: the same stretch of several rows, copied asynchronously into shared memory by a block's
// last COPIERS threads.
#pragma once
#include "elements.cuh"

DEVICE constexpr int power_of_two_from(int size) {
  return size <= 1 ? 1 : 2 * power_of_two_from(cdiv(size, 2));
}

// Each of these orders gives a panel's PITCH, and the `place` of a row's byte.

// For lanes that each read their own LANE_BYTES. Eight lanes, four in each of two rows, read 16
// bytes each in one cycle if they use all 32 banks. This reorders each 128 bytes so that they do.
template <int BYTES, int LANE_BYTES>
struct ByLanes {
  static constexpr int PITCH = BYTES;

  static DEVICE int place(unsigned row, unsigned byte) {
    int flip = 0;
    if constexpr (BYTES % 128 == 0) {
      if constexpr (LANE_BYTES == 16) flip = row % 2 * 64;
      if constexpr (LANE_BYTES == 32) flip = row % 2 * 16;
      if constexpr (LANE_BYTES == 64) flip = row % 2 * 32 | (byte >> 3 & 16);
    }
    return row * PITCH + (byte ^ flip);
  }
};

// For warps that read the same 16 bytes of eight rows, which an odd pitch puts in different banks.
template <int BYTES>
struct Padded {
  static constexpr int PITCH = BYTES | 16;

  static DEVICE int place(unsigned row, unsigned byte) { return row * PITCH + byte; }
};

// For Hopper's tensor cores: 128 bytes of every row, swizzled by the row, then the next 128.
template <int ROWS, int BYTES>
struct Slabs {
  static constexpr int PITCH = BYTES;

  static DEVICE int place(unsigned row, unsigned byte) {
    return (byte / 128 * ROWS + row) * 128 + (byte % 128 ^ row % 8 * 16);
  }
};

// The start of the first row that a thread copies, and how many rows the source has from there on.
struct Source {
  const char* start;
  int rows;

  DEVICE Source(const char* start, int rows) : start(in_registers(start)), rows(rows) {}
};

// ROWS stretches of BYTES, from rows of SOURCE_BYTES whose items are UNIT bytes wide. It takes
// SPREAD rows of the panel to move on one row in the source.
template <int ROWS, int BYTES, Offset SOURCE_BYTES, int UNIT, int SPREAD, class Order>
struct Panel {
  static constexpr int SIZE = cdiv(ROWS * Order::PITCH, 128) * 128;
  static constexpr int WIDEST = widest(BYTES, SOURCE_BYTES);
  // LANES threads share a row. A round is then the whole panel or a multiple of 16 rows, so that
  // each of a thread's addresses is its first plus a constant.
  static constexpr int LANES =
      least(power_of_two_from(BYTES / WIDEST), 8 * power_of_two_from(cdiv(COPIERS, 8 * ROWS)));
  static constexpr int ROUND = COPIERS / LANES;
  static_assert(ROUND >= ROWS || ROUND % 16 == 0, "a round must keep each thread on its side");

  static DEVICE unsigned first_row() { return threadIdx.x % COPIERS / LANES; }

  // Fills the panel from `first_byte` on, with zeros for whatever the source lacks.
  template <bool ALIGNED>
  static DEVICE void fill(char* panel, Source source, Offset first_byte) {
    constexpr int WIDTH = ALIGNED ? WIDEST : UNIT, STRIDE = LANES * WIDTH;
    const char* column = source.start + first_byte + threadIdx.x % LANES * WIDTH;
#pragma unroll(ALIGNED ? 16 : 1)
    for (int across = 0; across < BYTES; across += STRIDE) {
      const unsigned byte = across + threadIdx.x % LANES * WIDTH;
      if (BYTES % STRIDE && byte >= BYTES) continue;
      const bool within = SOURCE_BYTES % BYTES == 0 || first_byte + byte < SOURCE_BYTES;
#pragma unroll(ALIGNED ? 16 : 1)
      for (int down = 0; down < ROWS; down += ROUND) {
        const unsigned row = down + first_row();
        if (down + ROUND > ROWS && row >= ROWS) continue;
        const bool present = within && down / SPREAD < source.rows;
        const char* from = column + (down / SPREAD * SOURCE_BYTES + across);
        char* to = panel + Order::place(first_row(), byte) + Order::place(down, 0);
        if constexpr (WIDTH >= 4) {
          copy_async<WIDTH>(to, from, present);
        } else if constexpr (WIDTH == 2) {
          *reinterpret_cast<unsigned short*>(to) = load<2, 2>(from, 2 * present).at[0];
        } else {
          *to = load<1, 1>(from, present).at[0];
        }
      }
    }
  }

  template <int COUNT>
  static DEVICE Words<COUNT> read(const char* panel, int row, int first_byte) {
    constexpr int WIDTH = widest(COUNT, BYTES);
    Words<COUNT> words;
#pragma unroll
    for (int byte = 0; byte < COUNT; byte += WIDTH) {
      const char* from = panel + Order::place(row, first_byte + byte);
      unsigned* to = &words.at[byte / 4];
      if constexpr (WIDTH == 16) {
        const uint4 four = *reinterpret_cast<const uint4*>(from);
        to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
      } else if constexpr (WIDTH == 8) {
        const uint2 two = *reinterpret_cast<const uint2*>(from);
        to[0] = two.x, to[1] = two.y;
      } else if constexpr (WIDTH == 4) {
        to[0] = *reinterpret_cast<const unsigned*>(from);
      } else if constexpr (WIDTH == 2) {
        to[0] = *reinterpret_cast<const unsigned short*>(from);
      } else {
        to[0] = *reinterpret_cast<const unsigned char*>(from);
      }
    }
    return words;
  }
};
