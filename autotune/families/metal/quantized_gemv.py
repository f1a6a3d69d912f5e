"""A quantized matrix times a vector, in every format."""

from collections.abc import Iterator

from autotune.backends.backend import Backend
from autotune.families.family import Params
from autotune.families.metal import constraints, gemv_template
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


def _why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.m > 1:
        return "it serves M of 1"
    return constraints.quantized_unsupported(problem) or constraints.packed_along_k_unsupported(
        problem
    )


def _first_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    for vector in (32, 16):
        yield gemv_template.point(4, 32, vector, 1, 4, 1)
        yield gemv_template.point(2, 32, vector, 2, 2, 1)
        yield gemv_template.point(1, 32, vector, 1, 4, 4)


FAMILY = gemv_template.family(
    "metal_quantized_gemv",
    frozenset({Region.GEMV}),
    SPACE,
    _why_unsupported,
    first_guesses=_first_guesses,
)
