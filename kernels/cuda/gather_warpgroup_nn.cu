// The GEMM on Hopper's asynchronous tensor cores, over sorted rows, with transpose=False.
#include "packed_along_n.cuh"

#include "warpgroup.cuh"

#include "grouped.cuh"
