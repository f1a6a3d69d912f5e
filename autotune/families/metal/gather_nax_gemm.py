"""The GEMM on the M5's matrix units, over rows that are sorted by expert."""

from collections.abc import Iterator
from dataclasses import replace

from autotune.backends.backend import Backend
from autotune.families import segments
from autotune.families.family import Family, Params, Plan
from autotune.families.metal import gathering, nax, nax_gemm, tiled_template
from autotune.ops.experts.problem import GATES, ExpertProduct
from autotune.ops.matmul.regions import Region

_SOURCE = "metal/gather_gemm_nax.metal"
# A segment is one tile tall, and the experts' tiles fill the chip with no parts of K.
_FIXED = {"swizzle": 0, "partitions": 1}
SPACE = {name: values for name, values in nax_gemm.SPACE.items() if name not in _FIXED}


def _why_unsupported(problem: ExpertProduct, backend: Backend) -> str | None:
    reason = segments.why_unsupported(problem) or gathering.why_unsupported(problem)
    return reason or nax.why_unsupported(backend, problem.dtype)


def _why_illegal(problem: ExpertProduct, params: Params, backend: Backend) -> str | None:
    reason = segments.height_illegal(problem, params["bm"], least=16)
    one = problem.product(params["bm"])
    return reason or nax_gemm.why_illegal(one, {**params, **_FIXED}, backend)


def _first_guesses(problem: ExpertProduct, backend: Backend) -> Iterator[Params]:
    for bm in segments.best_heights(problem, SPACE["bm"], overhead=32)[:3]:
        for bn, wn in ((64, 2), (32, 1)):
            yield tiled_template.point(
                (bm, bn, 64, min(bm // 16, max(2, bm // 32)), wn), prefetch=0
            )


def _plan(problem: ExpertProduct, params: Params, backend: Backend) -> Plan:
    tiling = nax_gemm.tiling_of(problem.product(params["bm"]), {**params, **_FIXED})
    return gathering.grouped_plan(problem, replace(tiling, source=_SOURCE), backend)


FAMILY = Family(
    "metal_gather_nax_gemm",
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
