"""The tiled GEMM over rows that are sorted by expert, with the parameters of `tiled_template`."""

from collections.abc import Iterator
from dataclasses import replace

from autotune.backends.backend import Backend
from autotune.families import segments
from autotune.families.family import Family, Params, Plan
from autotune.families.metal import gathering, tiled_template
from autotune.ops.experts.problem import GATES, ExpertProduct
from autotune.ops.matmul.regions import Region

_SOURCE = "metal/gather_gemm.metal"
SPACE = {
    "bm": (8, 16, 32, 64, 128),
    "bn": (32, 64, 128),
    "bk": (32, 64),
    "wm": (1, 2, 4),
    "wn": (1, 2, 4),
    "widen": (0, 1),
    "prefetch": (0, 1),
}


def _why_unsupported(problem: ExpertProduct, backend: Backend) -> str | None:
    return segments.why_unsupported(problem) or gathering.why_unsupported(problem)


def _why_illegal(problem: ExpertProduct, params: Params, backend: Backend) -> str | None:
    reason = segments.height_illegal(problem, params["bm"], least=8)
    return reason or tiled_template.why_illegal(problem.product(params["bm"]), params, backend)


def _first_guesses(problem: ExpertProduct, backend: Backend) -> Iterator[Params]:
    # M1 and M2 emulate bfloat16, and a widened panel is never rounded to it.
    for widen in (1, 0) if problem.dtype == "bfloat16" else (0,):
        for bm in segments.best_heights(problem, SPACE["bm"], overhead=8)[:2]:
            for bn in (64, 32):
                tile = (bm, bn, 32, max(1, bm // 32), 2)
                yield tiled_template.point(tile, widen=widen, prefetch=1)


def _plan(problem: ExpertProduct, params: Params, backend: Backend) -> Plan:
    tiling = tiled_template.tiling_of(problem.product(params["bm"]), params)
    return gathering.grouped_plan(problem, replace(tiling, source=_SOURCE), backend)


FAMILY = Family(
    "metal_gather_gemm",
    frozenset({Region.SKINNY, Region.STEEL}),
    SPACE,
    _why_unsupported,
    _plan,
    _why_illegal,
    _first_guesses,
    sources=(_SOURCE, gathering.SEGMENTS),
    operation="experts",
    features=frozenset(GATES),
)
