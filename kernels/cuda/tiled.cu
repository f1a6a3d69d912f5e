// The tiled GEMM, for one weight or group.
#include "tiled.cuh"

#include "one_weight.cuh"
