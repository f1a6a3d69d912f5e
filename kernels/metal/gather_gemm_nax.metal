// The tiled GEMM on the M5's matrix units, over rows that are sorted by expert.
#include "gemm_tiled_nax.h"
#include "grouped.h"
