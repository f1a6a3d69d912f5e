// The indices of an expert product. Each stands for one choice: a token, and an expert that it
// picked. They come as `constant` when there are few, so that their pointer's type is left open.
#pragma once

namespace autotune {

// An index that is out of range, or negative, means the last expert, so that no read strays.
template <typename Indices>
METAL_FUNC int expert_at(Indices indices, int choice) {
  return int(min(uint(indices[choice]), uint(EXPERTS - 1)));
}

} // namespace autotune
