"""Searches a GEMM on (high, low) pairs of float32, for Apple GPUs, which have no float64.

A threadgroup makes a `bm` by `bn` tile from panels `bk` deep, and each thread `tm` by `tn` of it.
"""

from collections.abc import Iterator

from autotune.backends.backend import Backend
from autotune.families.family import Params
from autotune.families.metal import constraints, launch, tiled_gemm
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region

SOURCE = "metal/gemm_extended.metal"
# The sums are renormalised once for each panel, so a deeper one would lose accuracy.
SPACE = {
    "bm": (8, 16, 32, 64),
    "bn": (8, 16, 32, 64),
    "bk": (8, 16),
    "tm": (1, 2, 4),
    "tn": (1, 2, 4),
}
_FIRST_GUESSES = ((32, 32, 16, 2, 4), (64, 64, 8, 4, 4), (16, 16, 16, 2, 2), (8, 8, 16, 1, 1))
# A kernel that holds so many sums may not be allowed a larger threadgroup.
_MOST_THREADS = 256


def _why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if not problem.extended:
        return "it serves extended precision only"
    return constraints.size_unsupported(problem)


def _threads(params: Params) -> int:
    return params["bm"] * params["bn"] // (params["tm"] * params["tn"])


def _tiling(problem: Matmul, params: Params) -> launch.Tiling:
    panels = tiled_gemm.panel_constants(problem, params, _threads(params), tiled_gemm.PAD)
    return launch.Tiling(
        SOURCE,
        params["bm"],
        params["bn"],
        _threads(params) // 32,
        staging_bytes=2 * tiled_gemm.panel_bytes(problem, params, 4, tiled_gemm.PAD),
        constants={**panels, "TM": params["tm"], "TN": params["tn"]},
    )


def _why_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    if not 32 <= _threads(params) <= _MOST_THREADS:
        return f"a threadgroup needs 32 to {_MOST_THREADS} threads"
    if constraints.oversized(params["bm"], problem.m, 8) or constraints.oversized(
        params["bn"], problem.n, 8
    ):
        return "half of the tile would lie outside the output"
    return constraints.limit_illegal(_tiling(problem, params), backend)


def _first_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    return (dict(zip(SPACE, values, strict=True)) for values in _FIRST_GUESSES)


_family = launch.template(_tiling, _why_illegal, SOURCE)
FAMILY = _family("metal_extended", set(Region), SPACE, _why_unsupported, _first_guesses)
