"""A dense matrix times a vector, in either layout."""

from collections.abc import Iterator

from autotune.backends.backend import Backend
from autotune.families.family import Params
from autotune.families.metal import constraints, gemv_template, launch
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region

SPACE = {
    "outputs": (1, 2, 4, 8),
    "lanes": (1, 2, 4, 8, 16, 32),
    "vector": (2, 4, 8, 16),
    "unroll": (1, 2, 4),
    "simdgroups": (1, 2, 4, 8, 16),
    "split": (1, 2, 4, 8, 16),
}


def _why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.m > 1 and problem.n > 1:
        return "it serves M of 1 or N of 1"
    return constraints.dense_unsupported(problem) or constraints.rows_unsupported(problem)


def _first_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    load = launch.WIDEST_LOAD_BYTES // problem.item_bytes
    if launch.weight_along_k(problem):
        yield gemv_template.point(4, 32, load, 2, 4, 1)
        yield gemv_template.point(2, 32, load, 2, 8, 4)
        yield gemv_template.point(1, 32, load, 1, 8, 8)
        yield gemv_template.point(1, 32, load, 1, 4, 1)
    else:
        yield gemv_template.point(load, 4, 4, 1, 8, 8)
        yield gemv_template.point(4, 8, 4, 2, 8, 8)
        yield gemv_template.point(4, 2, 4, 1, 4, 1)


FAMILY = gemv_template.family(
    "metal_gemv", frozenset({Region.GEMV}), SPACE, _why_unsupported, first_guesses=_first_guesses
)
