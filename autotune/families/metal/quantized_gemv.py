"""A quantized matrix times a vector, in every format."""

from collections.abc import Iterator

from autotune.backends.backend import Backend
from autotune.families.family import Params
from autotune.families.metal import registers, rules
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region

SPACE = {
    "outputs": (1, 2, 4, 8),
    "lanes": (8, 16, 32),
    "vector": (8, 16, 32),
    "unroll": (1, 2, 4),
    "simdgroups": (1, 2, 4, 8),
    "split": (1, 2, 4, 8),
}


def _refusal(problem: Matmul, backend: Backend) -> str | None:
    return rules.quantized_refusal(problem) or ("it serves M of 1" if problem.m > 1 else None)


def _seeds(problem: Matmul, backend: Backend) -> Iterator[Params]:
    for vector in (32, 16):
        yield registers.point(4, 32, vector, 1, 4, 1)
        yield registers.point(2, 32, vector, 2, 2, 1)
        yield registers.point(1, 32, vector, 1, 4, 4)


FAMILY = registers.family(
    "metal_quantized_gemv", frozenset({Region.GEMV}), SPACE, _refusal, seeds=_seeds
)
