"""The tiled GEMM for each weight of a batch."""

from collections.abc import Iterator

from autotune.backends.backend import Backend
from autotune.families.cuda import batching, launching, tiling
from autotune.families.family import Family, Params, Plan
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region

_SOURCE = "cuda/batch_tiled.cu"


def why_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    reason = tiling.height_illegal(problem, params["bm"])
    return reason or tiling.tile_illegal(problem, params, backend, 1)


def first_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    for bm in reversed(tiling.SPACE["bm"]):
        yield from tiling.stacked_guesses(problem, bm, backend)


def plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    kernel = tiling.build(problem, params, backend, _SOURCE)
    return batching.plan(problem, kernel, params["bn"], params["bm"])


FAMILY = Family(
    "cuda_batch_tiled",
    frozenset({Region.SPLIT_K, Region.STEEL}),
    tiling.STACKED_SPACE,
    batching.why_unsupported,
    plan,
    why_illegal,
    first_guesses,
    sources=(_SOURCE,),
    operation="matmul",
    features=launching.EPILOGUES,
)
