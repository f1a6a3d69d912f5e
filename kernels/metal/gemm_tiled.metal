// A tiled GEMM on simdgroup matrices.
#include "gemm_tiled.h"
#include "one_tile.h"
