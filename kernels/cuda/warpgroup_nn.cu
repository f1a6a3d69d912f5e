// The GEMM on Hopper's asynchronous tensor cores, for one quantized weight with transpose=False.
#include "packed_along_n.cuh"

#include "warpgroup.cuh"

#include "one_weight.cuh"
