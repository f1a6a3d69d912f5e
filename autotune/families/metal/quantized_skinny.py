"""Quantized products of 2 to 16 rows held in registers, in every format."""

from collections.abc import Iterator

from autotune.backends.backend import Backend
from autotune.families.family import Params
from autotune.families.metal import constraints, gemv_template, quantized_gemv
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region

SPACE = {**quantized_gemv.SPACE, "passes": (1, 2, 4)}


def _why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    return constraints.quantized_unsupported(problem) or constraints.skinny_unsupported(problem)


def _first_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    """Stock reads and unpacks the weights again for each row at M=2 on M1 and M2."""
    passes = 1 if problem.m <= 8 else 2
    for vector in (16, 32):
        for outputs, lanes, split in ((4, 32, 1), (2, 16, 1), (2, 32, 4)):
            yield {**gemv_template.point(outputs, lanes, vector, 1, 4, split), "passes": passes}


FAMILY = gemv_template.family(
    "metal_quantized_skinny",
    frozenset({Region.SKINNY}),
    SPACE,
    _why_unsupported,
    first_guesses=_first_guesses,
)
