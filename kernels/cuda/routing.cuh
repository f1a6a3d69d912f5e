// The indices of an expert product. Each stands for one choice: a token, and an expert that it picked.
#pragma once
#include "elements.cuh"

// An index that is out of range, or negative, means the last expert, so that no read strays.
DEVICE int expert_at(const unsigned* indices, int choice, int experts) {
  unsigned index;
  read_global<4, false>(&index, reinterpret_cast<const char*>(indices + choice));
  return index < unsigned(experts) ? index : experts - 1;
}

DEVICE unsigned lanes_where(bool condition) {
  return __ballot_sync(0xffffffffu, condition);
}
