// The GEMM on Hopper's asynchronous tensor cores, over rows that are sorted by expert.
#include "warpgroup.cuh"

#include "grouped.cuh"
