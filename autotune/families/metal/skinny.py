"""Dense products of 2 to 16 rows held in registers, with the weight in either layout."""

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
    "simdgroups": (1, 2, 4, 8),
    "split": (1, 2, 4, 8),
    "passes": (1, 2, 4),
}


def _why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    return constraints.dense_unsupported(problem) or constraints.skinny_unsupported(problem)


def _first_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    """On M1 and M2, and for float32 or nn anywhere, stock pads these rows to a GEMM tile."""
    load = launch.WIDEST_LOAD_BYTES // problem.item_bytes
    if launch.weight_along_k(problem):
        points = [(2, 32, load, 2, 4, 1), (4, 32, load, 1, 4, 2), (1, 16, 4, 4, 2, 1)]
        points.append((1, 32, load, 1, 8, 8))
    else:
        points = [(4, 4, 4, 1, 8, 8), (8, 8, 4, 1, 8, 8), (2, 2, 4, 1, 4, 4)]
    for point in points:
        yield {**gemv_template.point(*point), "passes": 1 if problem.m <= 8 else 2}


FAMILY = gemv_template.family(
    "metal_skinny",
    frozenset({Region.SKINNY}),
    SPACE,
    _why_unsupported,
    first_guesses=_first_guesses,
)
