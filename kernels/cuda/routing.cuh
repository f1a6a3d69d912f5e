// The indices of an expert product. Each stands for one choice: a token, and an expert that it picked.
#pragma once
#include "elements.cuh"

// An index that is out of range, or negative, means the last expert, so that no read strays.
DEVICE int expert_at(const unsigned* indices, int choice, int experts) {
  unsigned index;
  read_global<4, false>(&index, reinterpret_cast<const char*>(indices + choice));
  return index < unsigned(experts) ? index : experts - 1;
}

// The lanes whose value is this lane's. Every value is under `limit`.
DEVICE unsigned lanes_sharing(unsigned value, unsigned limit) {
  unsigned same = ~0u;
  for (unsigned bit = 1; bit < limit; bit *= 2) {
    const unsigned set = lanes_where(value & bit);
    same &= value & bit ? set : ~set;
  }
  return same;
}

// The value of another lane.
DEVICE float from_lane(float value, int lane) {
  return from_lane_xor(value, lane ^ threadIdx.x % 32);
}

DEVICE unsigned bits_from_lane(unsigned bits, int lane) {
  return __float_as_uint(from_lane(__uint_as_float(bits), lane));
}
