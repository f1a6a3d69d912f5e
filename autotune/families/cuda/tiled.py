"""A tiled tensor-core GEMM for any M, which unpacks quantized weights in registers."""

from collections.abc import Iterator

from autotune.backends.backend import Backend
from autotune.families.cuda import launching, tiling
from autotune.families.family import Family, Params, Plan
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region


def why_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    return tiling.why_illegal(problem, params, backend, splits=1)


def first_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    return tiling.first_guesses(problem, backend, splits=1)


def plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    kernel = tiling.build(problem, params, backend)
    return launching.single_launch(problem, kernel, params["bn"], params["bm"])


FAMILY = Family(
    "cuda_tiled",
    frozenset({Region.SKINNY, Region.SPLIT_K, Region.STEEL}),
    tiling.SPACE,
    launching.tensor_core_unsupported,
    plan,
    why_illegal,
    first_guesses,
    sources=(tiling.SOURCE,),
    operation="matmul",
    features=launching.EPILOGUES,
)
