// The tiled GEMM on simdgroup matrices, over rows that are sorted by expert.
#include "gemm_tiled.h"
#include "grouped.h"
