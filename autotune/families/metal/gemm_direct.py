"""A dense or quantized GEMM with no threadgroup staging, for the caches of M3 and later."""

from collections.abc import Iterator

from autotune.backends.backend import Backend
from autotune.families.family import Params
from autotune.families.metal import constraints, direct_template
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import LARGEST_EXACT_M, Region

SPACE = {
    "bm": (16, 32, 64),
    "bn": (8, 16, 32, 64),
    "vector": (1, 2, 4, 8, 16, 32),
    "simdgroups": (1, 2, 4, 8),
    "split": (1, 2, 4, 8),
}


def _why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.m <= LARGEST_EXACT_M:
        return f"it serves M above {LARGEST_EXACT_M}"
    return (
        constraints.standard_unsupported(problem)
        or constraints.rows_unsupported(problem)
        or constraints.packed_along_k_unsupported(problem)
    )


def _first_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    if problem.quantization:
        yield direct_template.point(32, 16, 16, 4, 4)
        yield direct_template.point(32, 8, 32, 4, 1)
    else:
        # metal-flash-attention's choice for M3 and later, and the same with wider loads.
        yield direct_template.point(32, 32, 1, 1, 1)
        yield direct_template.point(32, 32, 4, 4, 1)
        yield direct_template.point(32, 16, 4, 8, 8)


FAMILY = direct_template.family(
    "metal_gemm_direct",
    frozenset({Region.STEEL, Region.SPLIT_K}),
    SPACE,
    _why_unsupported,
    first_guesses=_first_guesses,
)
