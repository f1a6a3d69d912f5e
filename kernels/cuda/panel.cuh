// A panel: the same stretch of several rows, copied asynchronously into shared memory.
#pragma once
#include "elements.cuh"

// ROWS stretches of BYTES, from rows of SOURCE_BYTES whose items are UNIT bytes wide. A lane
// reads back LANE_BYTES at a time.
template <int ROWS, int BYTES, Offset SOURCE_BYTES, int UNIT, int LANE_BYTES>
struct Panel {
  static constexpr int SIZE = cdiv(ROWS * BYTES, 128) * 128;

  // Eight lanes, four in each of two rows, read 16 bytes each in one cycle if they use all 32
  // banks. This reorders the 16-byte pieces of each 128 so that they do.
  static DEVICE int place(int row, int byte) {
    int flip = 0;
    if constexpr (BYTES % 128 == 0) {
      if constexpr (LANE_BYTES == 16) flip = row % 2 * 64;
      if constexpr (LANE_BYTES == 32) flip = row % 2 * 16;
      if constexpr (LANE_BYTES == 64) flip = row % 2 * 32 | (byte >> 3 & 16);
    }
    return row * BYTES + (byte ^ flip);
  }

  // Fills the panel from `first_byte` on, with zeros past the end of the source rows.
  // `source(row)` points at a row's start. Rows from `rows` on are left as they are.
  template <int THREADS, bool ALIGNED, class Source>
  static DEVICE void fill(char* panel, Offset first_byte, int rows, Source source) {
    constexpr int WIDTH = ALIGNED ? widest(BYTES, SOURCE_BYTES) : UNIT;
    constexpr int PIECES = BYTES / WIDTH, ROUNDS = cdiv(ROWS * PIECES, THREADS);
#pragma unroll(ALIGNED ? 16 : 1)
    for (int round = 0; round < ROUNDS; ++round) {
      // Written so that, where rows divide among the threads, each keeps one column throughout.
      const bool regular = THREADS % PIECES == 0;
      const unsigned index = round * THREADS + threadIdx.x;
      const int row = regular ? round * (THREADS / PIECES) + threadIdx.x / PIECES : index / PIECES;
      const int byte = (regular ? threadIdx.x : index) % PIECES * WIDTH;
      const bool present = SOURCE_BYTES % BYTES == 0 || first_byte + byte < SOURCE_BYTES;
      const char* from = source(row) + (present ? first_byte + byte : 0);
      char* to = panel + place(row, byte);
      if (row >= rows) continue;
      if constexpr (WIDTH >= 4) {
        copy_async<WIDTH>(to, from, present);
      } else if constexpr (WIDTH == 2) {
        *reinterpret_cast<unsigned short*>(to) = load<2, 2>(from, 2 * present).at[0];
      } else {
        *to = load<1, 1>(from, present).at[0];
      }
    }
  }

  template <int COUNT>
  static DEVICE Words<COUNT> read(const char* panel, int row, int first_byte) {
    constexpr int WIDTH = widest(COUNT, BYTES);
    Words<COUNT> words;
#pragma unroll
    for (int byte = 0; byte < COUNT; byte += WIDTH) {
      const char* from = panel + place(row, first_byte + byte);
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
