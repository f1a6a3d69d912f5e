// Finds the last of a team of blocks to finish, so that it can join their results in one launch.
//
// MLX's outputs are recycled memory, and filling one costs a launch. So a counter carries a tag
// while it is in use, and whichever block first finds it without the tag starts it from zero.
// The tag is a NaN in every float format, with payloads that no arithmetic produces.
#pragma once
#include "attention_hardware.cuh"

using Counter = unsigned long long;
constexpr Counter COUNT_BITS = 0xffff, IN_USE = 0xffa57fd3ffc90000ull;

DEVICE Counter peek(Counter* counter) {
  return *static_cast<volatile Counter*>(counter);
}

// One thread of each block calls this before `arrives_last`, with what it saw at any earlier time.
DEVICE void open_counter(Counter* counter, Counter seen) {
  if ((seen & ~COUNT_BITS) != IN_USE) atomicCAS(counter, seen, IN_USE);
}

// The same thread calls this after a barrier. If it is true, then after one more barrier the
// block can read all that the team's `blocks` wrote before they arrived.
DEVICE bool arrives_last(Counter* counter, int blocks) {
  if ((count_in_order(counter) & COUNT_BITS) != blocks - 1) return false;
  // A tag that was left behind would spoil the next launch that is given this memory.
  *counter = 0;
  return true;
}
