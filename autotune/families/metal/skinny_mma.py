"""Dense products of 2 to 16 rows on 8x8 simdgroup matrices, with the weight in either layout."""

from collections.abc import Iterator

from autotune.backends.backend import Backend
from autotune.families.family import Params
from autotune.families.metal import constraints, direct_template
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region

SPACE = {
    "bm": (8, 16),
    "bn": (8, 16, 32, 64),
    "vector": (1, 2, 4, 8, 16),
    "simdgroups": (1, 2, 4, 8),
    "split": (1, 2, 4, 8),
}


def _why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    return constraints.dense_unsupported(problem) or constraints.skinny_unsupported(problem)


def _first_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    bm = 8 if problem.m <= 8 else 16
    yield direct_template.point(bm, 16, 8, 4, 4)
    yield direct_template.point(bm, 32, 4, 8, 8)
    yield direct_template.point(bm, 8, 8, 4, 1)


FAMILY = direct_template.family(
    "metal_skinny_mma",
    frozenset({Region.SKINNY}),
    SPACE,
    _why_unsupported,
    first_guesses=_first_guesses,
)
