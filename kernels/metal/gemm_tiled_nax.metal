// A tiled GEMM on the matrix units.
#include "gemm_tiled_nax.h"
#include "one_tile.h"
