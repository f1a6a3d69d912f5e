// The GEMM on Hopper's asynchronous tensor cores, for one weight or group.
#include "packed_along_k.cuh"

#include "warpgroup.cuh"

#include "one_weight.cuh"
