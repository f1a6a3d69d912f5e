// The GEMM on Hopper's asynchronous tensor cores, over rows that are sorted by expert.
#include "packed_along_k.cuh"

#include "warpgroup.cuh"

#include "grouped.cuh"
