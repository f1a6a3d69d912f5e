"""The tiled GEMM over rows that are sorted by expert. A tile never spans two experts."""

from collections.abc import Iterator

from autotune.backends.backend import Backend
from autotune.families import segments
from autotune.families.cuda import gathering, tiling
from autotune.families.family import Family, Params, Plan
from autotune.ops.experts.problem import GATES, ExpertProduct
from autotune.ops.matmul.regions import Region
from autotune.ops.problem import LARGEST_SIZE

_SOURCE = "cuda/gather_tiled.cu"


def why_illegal(problem: ExpertProduct, params: Params, backend: Backend) -> str | None:
    reason = segments.height_illegal(problem, params["bm"], least=8)
    return reason or tiling.tile_illegal(problem.product(params["bm"]), params, backend, 1)


def first_guesses(problem: ExpertProduct, backend: Backend) -> Iterator[Params]:
    for bm in segments.best_heights(problem, tiling.SPACE["bm"], overhead=32)[:2]:
        yield from tiling.stacked_guesses(problem.product(bm), bm, backend)


def plan(problem: ExpertProduct, params: Params, backend: Backend) -> Plan:
    shared = tiling.shared_bytes(problem.product(1), params)
    named, threads = tiling.constants(params), tiling.threads(params)
    kernel = gathering.build(problem, backend, _SOURCE, named, threads, shared)
    return gathering.grouped_plan(problem, params, backend, kernel, LARGEST_SIZE)


FAMILY = Family(
    "cuda_gather_tiled",
    frozenset({Region.SKINNY, Region.STEEL}),
    tiling.STACKED_SPACE,
    gathering.grouped_unsupported,
    plan,
    why_illegal,
    first_guesses,
    sources=(_SOURCE, gathering.SEGMENTS),
    operation="experts",
    features=frozenset(GATES),
)
