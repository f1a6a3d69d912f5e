// Reads a cache where it lies, in runs of 8 adjacent elements of one key or value.
#pragma once
#include "common.h"
#if AUTOTUNE_PACKED
#include "dequantize.h"
#endif

namespace autotune {

constant constexpr int RUN = 8;

// An array of (batch, heads, rows, items), at any strides.
template <typename U>
struct Strided {
  const device U* first;
  const constant int64_t* steps;
};

// One head of such an array. `wide` says whether a run can be read in whole loads.
template <typename U>
struct Rows {
  const device U* first;
  long pitch;
  long step;
  bool wide;
};

template <int WIDTH, typename U>
METAL_FUNC Rows<U> rows_of(Strided<U> array, int batch, int head) {
  Rows<U> rows;
  rows.first = array.first + batch * array.steps[0] + head * array.steps[1];
  rows.pitch = array.steps[2];
  rows.step = array.steps[3];
  rows.wide =
      rows.step == 1 && rows.pitch % WIDTH == 0 && is_aligned(rows.first, WIDTH * int(sizeof(U)));
  return rows;
}

// One query, key or value of such an array.
METAL_FUNC Line<T> line_of(Strided<T> array, int batch, int head, int row) {
  const constant int64_t* steps = array.steps;
  return {array.first + (batch * steps[0] + head * steps[1] + row * steps[2]), steps[3]};
}

template <int COUNT, int WIDTH, typename U>
METAL_FUNC void read_items(thread U* items, Rows<U> rows, int row, int item) {
  const device U* source = rows.first + row * rows.pitch;
  if (rows.wide) {
    fetch<U, COUNT, WIDTH>(items, source + item);
  } else {
    UNROLLED for (int i = 0; i < COUNT; i++) {
      items[i] = source[(item + i) * rows.step];
    }
  }
}

#if AUTOTUNE_PACKED
constant constexpr int RUN_WORDS = RUN * BITS / 32;

struct Cache {
  Strided<uint> words;
  Strided<T> scales;
  Strided<T> biases;
};

struct Head {
  Rows<uint> words;
  Rows<T> scales;
  Rows<T> biases;
};

METAL_FUNC Head head_of(Cache cache, int batch, int head) {
  return {
      rows_of<RUN_WORDS>(cache.words, batch, head),
      rows_of<1>(cache.scales, batch, head),
      rows_of<1>(cache.biases, batch, head)};
}

METAL_FUNC void read_run(thread float* elements, Head head, int slot, int first) {
  PackedRun<RUN> run;
  read_items<RUN_WORDS, RUN_WORDS>(run.words, head.words, slot, first / RUN * RUN_WORDS);
  run.scale = head.scales.first[slot * head.scales.pitch + first / GROUP * head.scales.step];
  run.offset = head.biases.first[slot * head.biases.pitch + first / GROUP * head.biases.step];
  UNROLLED for (int i = 0; i < RUN; i++) {
    elements[i] = element<float>(run, i);
  }
}
#else
constant constexpr int WIDEST = 16 / int(sizeof(T));

struct Cache {
  Strided<T> elements;
};

typedef Rows<T> Head;

METAL_FUNC Head head_of(Cache cache, int batch, int head) {
  return rows_of<WIDEST>(cache.elements, batch, head);
}

template <typename U>
METAL_FUNC void read_run(thread U* elements, Head head, int slot, int first) {
  T stored[RUN];
  read_items<RUN, WIDEST>(stored, head, slot, first);
  UNROLLED for (int i = 0; i < RUN; i++) {
    elements[i] = static_cast<U>(stored[i]);
  }
}
#endif

} // namespace autotune
