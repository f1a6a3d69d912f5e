"""Up to 16 rows times a quantized weight that is packed along N (transpose=False)."""

from collections.abc import Iterator

from autotune.backends.backend import Backend
from autotune.families.family import Params
from autotune.families.metal import constraints, gemv_template
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import LARGEST_EXACT_M, Region
from autotune.ops.problem import cdiv

SPACE = {
    "outputs": (8, 16, 32),
    "lanes": (1, 2, 4, 8),
    "vector": (1, 2, 4),
    "unroll": (1, 2),
    "simdgroups": (1, 2, 4, 8),
    "split": (1, 2, 4, 8),
    "passes": (1, 2, 3, 4, 5, 6, 7, 8),
}
# A lane that keeps more sums than this has no registers left for its weights.
_MOST_SUMS = 64


def _why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.layout != "nn" or problem.m > LARGEST_EXACT_M:
        return f"it serves transpose=False, for M up to {LARGEST_EXACT_M}"
    return constraints.quantized_unsupported(problem)


def _first_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    assert problem.quantization is not None
    outputs = max(8, constraints.shortest_run(problem.quantization))
    passes = next(p for p in SPACE["passes"] if cdiv(problem.m, p) * outputs <= _MOST_SUMS)
    for lanes, split in ((2, 8), (4, 8), (1, 4)):
        yield {**gemv_template.point(outputs, lanes, 2, 1, 8, split), "passes": passes}


FAMILY = gemv_template.family(
    "metal_quantized_gemv_nn",
    frozenset({Region.GEMV, Region.SKINNY}),
    SPACE,
    _why_unsupported,
    first_guesses=_first_guesses,
)
