// The activations' type, and loads of a few bytes at whatever width their alignment allows.
#pragma once
#include "hardware.cuh"

// Offsets into whole arrays can pass 2^31.
using Offset = long long;

#if FLOAT32
using Element = float;
#else
using Element = unsigned short;
#endif
constexpr int ELEMENT_BYTES = sizeof(Element);

DEVICE constexpr int cdiv(int size, int step) {
  return (size - 1) / step + 1;
}

DEVICE constexpr int least(int a, int b) {
  return a < b ? a : b;
}

// The widest load, up to 16 bytes, that divides both sizes.
DEVICE constexpr int widest(Offset a, Offset b) {
  const int low_bits = static_cast<int>((a | b | 16) & 31);
  return low_bits & -low_bits;
}

DEVICE bool is_aligned(const void* pointer, int bytes = 16) {
  return reinterpret_cast<unsigned long long>(pointer) % bytes == 0;
}

// The same pointer, to be read only once `wait_for_inputs` has given this zero.
template <class Item>
DEVICE Item* after(Item* pointer, Offset zero) {
  return (Item*)((const char*)pointer + zero);
}

// Where several results share one buffer, each starts on a line of the cache.
constexpr int PIECE_ALIGNMENT = 128;

// The piece that follows one of `count` items.
template <class Next, class Item>
DEVICE Next* next_piece(Item* piece, Offset count) {
  const Offset lines = (count * Offset(sizeof(Item)) + PIECE_ALIGNMENT - 1) / PIECE_ALIGNMENT;
  return reinterpret_cast<Next*>(reinterpret_cast<char*>(piece) + lines * PIECE_ALIGNMENT);
}

DEVICE unsigned lanes_where(bool condition) {
  return __ballot_sync(0xffffffffu, condition);
}

// Element `index` of some words, as a float.
DEVICE float element_at(const unsigned* words, int index) {
  if constexpr (FLOAT32) {
    return __uint_as_float(words[index]);
  } else if constexpr (BFLOAT16) {
    return __uint_as_float(index % 2 ? words[index / 2] & 0xffff0000u : words[index / 2] << 16);
  } else {
    return float16_to_float(static_cast<unsigned short>(words[index / 2] >> index % 2 * 16));
  }
}

DEVICE float read_element(const Element* from) {
  unsigned word;
  read_global<ELEMENT_BYTES, false>(&word, reinterpret_cast<const char*>(from));
  return element_at(&word, 0);
}

DEVICE Element to_element(float value) {
  if constexpr (FLOAT32) {
    return value;
  } else {
    return static_cast<unsigned short>(round_to_halves(value, value));
  }
}

template <int BYTES>
struct Words {
  unsigned at[cdiv(BYTES, 4)];
};

// BYTES from global memory in loads of WIDTH. Those from `present` on are not read, and are zero.
template <int BYTES, int WIDTH, bool ONCE = false>
DEVICE Words<BYTES> load(const char* from, int present) {
  Words<BYTES> words = {};
#pragma unroll
  for (int byte = 0; byte < BYTES; byte += WIDTH) {
    if (byte >= present) continue;
    if constexpr (WIDTH >= 4) {
      // Narrower loads share their 32-byte sectors, and need L1 to fetch each only once.
      read_global<WIDTH, ONCE && WIDTH == BYTES>(&words.at[byte / 4], from + byte);
    } else {
      unsigned part;
      read_global<WIDTH, false>(&part, from + byte);
      words.at[byte / 4] |= part << byte % 4 * 8;
    }
  }
  return words;
}

// How many bytes of a row of ROW_BYTES lie at or after `byte`, up to BYTES. When the kernel's
// steps fit the row exactly, this is a constant and the loads lose their conditions.
template <int BYTES, Offset ROW_BYTES, bool EXACT>
DEVICE int bytes_left(Offset byte) {
  if constexpr (EXACT) {
    return BYTES;
  } else if constexpr (ROW_BYTES % BYTES == 0) {
    return byte < ROW_BYTES ? BYTES : 0;
  } else {
    return byte + BYTES <= ROW_BYTES ? BYTES : byte < ROW_BYTES ? int(ROW_BYTES - byte) : 0;
  }
}
