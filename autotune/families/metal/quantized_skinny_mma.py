"""Quantized products of 2 to 16 rows on 8x8 simdgroup matrices, in every format."""

from collections.abc import Iterator

from autotune.backends.backend import Backend
from autotune.families.family import Params
from autotune.families.metal import constraints, direct_template, skinny_mma
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region

SPACE = {**skinny_mma.SPACE, "vector": (8, 16, 32)}


def _why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    return constraints.quantized_unsupported(problem) or constraints.skinny_unsupported(problem)


def _first_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    """Stock's kernel of this kind needs N and K to be round and large, and M of 3, 4 or 6."""
    bm = 8 if problem.m <= 8 else 16
    for vector in (16, 32):
        yield direct_template.point(bm, 16, vector, 4, 4)
        yield direct_template.point(bm, 32, vector, 4, 4)
        yield direct_template.point(bm, 8, vector, 2, 1)


FAMILY = direct_template.family(
    "metal_quantized_skinny_mma",
    frozenset({Region.SKINNY}),
    SPACE,
    _why_unsupported,
    first_guesses=_first_guesses,
)
