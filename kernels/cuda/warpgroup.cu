// The GEMM on Hopper's asynchronous tensor cores, for one weight or group.
#include "warpgroup.cuh"

#include "one_weight.cuh"
