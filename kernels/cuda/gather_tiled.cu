// The tiled GEMM, over rows that are sorted by expert.
#include "tiled.cuh"

#include "grouped.cuh"
