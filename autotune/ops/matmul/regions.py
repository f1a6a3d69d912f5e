"""Sorts products into four regions of shapes. A region picks the families that are tried first."""

import operator
from enum import StrEnum

from autotune.ops.fields import check_size
from autotune.ops.problem import cdiv

LARGEST_EXACT_M = 16
# 256 tiles of 32x32 are the fewest that give each core of a large GPU about two.
_TILE = 32
_FILLING_TILES = 256
# Under this depth the launch that adds the partial sums costs more than splitting saves.
_DEEP_K = 1024


class Region(StrEnum):
    GEMV = "gemv"
    SKINNY = "skinny"
    SPLIT_K = "split_k"
    STEEL = "steel"


def classify(m: int, n: int, k: int) -> Region:
    """Give the region of an MxK by KxN product, with leading dimensions already folded into M."""
    for name, size in (("M", m), ("N", n), ("K", k)):
        check_size(name, operator.index(size) if hasattr(size, "__index__") else size)
    if m == 1 or n == 1:
        return Region.GEMV
    if m <= LARGEST_EXACT_M:
        return Region.SKINNY
    few_tiles = cdiv(m, _TILE) * cdiv(n, _TILE) <= _FILLING_TILES
    deep = k >= max(_DEEP_K, 2 * m, 2 * n)
    return Region.SPLIT_K if few_tiles and deep else Region.STEEL
