"""An expert product for few tokens in any order, with the parameters of `gemv_template`."""

from collections.abc import Iterator
from dataclasses import replace

import mlx.core as mx

from autotune.backends.backend import Backend
from autotune.families.family import Family, Params, Plan
from autotune.families.metal import gathering, gemv_template
from autotune.ops.experts.operands import Operands, output_shape
from autotune.ops.experts.problem import FEATURES, ExpertProduct
from autotune.ops.matmul.regions import Region

_SOURCE, _COMBINING = "metal/gather_gemv.metal", "metal/gather_combine.metal"
# Each choice reads its expert for itself, where a grouped GEMM reads it once.
_MOST_ROWS_EACH = 16
SPACE = {
    "outputs": (1, 2, 4, 8),
    "lanes": (8, 16, 32),
    "vector": (4, 8, 16, 32),
    "unroll": (1, 2, 4),
    "simdgroups": (1, 2, 4, 8),
    "split": (1, 2, 4),
}


def _why_unsupported(problem: ExpertProduct, backend: Backend) -> str | None:
    if not problem.transpose:
        return "it needs weights packed along K (transpose=True)"
    if problem.sorted and problem.rows_each > _MOST_ROWS_EACH:
        return f"it serves up to {_MOST_ROWS_EACH} sorted rows for each expert"
    return "it needs N above 1" if problem.n == 1 else gathering.why_unsupported(problem)


def _why_illegal(problem: ExpertProduct, params: Params, backend: Backend) -> str | None:
    return gemv_template.why_illegal(problem.product(1), params, backend)


def _first_guesses(problem: ExpertProduct, backend: Backend) -> Iterator[Params]:
    """An expert's K is short, so that fewer lanes along it often leave none idle."""
    vectors = (32, 16) if problem.quantization else (8, 4)
    spans = [(lanes, vector) for vector in vectors for lanes in (32, 16, 8)]
    spans.sort(key=lambda span: -problem.k % (span[0] * span[1]))
    # A weighted sum has a layer for each token only, so that it needs narrower tiles.
    wide = 2 if problem.combine or problem.activation else 4
    for lanes, vector in spans:
        yield gemv_template.point(wide, lanes, vector, 1, 4, 1)
        yield gemv_template.point(wide // 2, lanes, vector, 1, 2, 1)


def _plan(problem: ExpertProduct, params: Params, backend: Backend) -> Plan:
    source, last = (_COMBINING, "scores") if problem.combine else (_SOURCE, "fanout")
    tiling = replace(gemv_template.tiling_of(problem.product(1), params), source=source)
    kernel, groups = gathering.build(problem, tiling, backend, ("indices", last))

    def run(operands: Operands) -> list[mx.array]:
        # MLX would pass an array with no dimensions by value.
        inputs = [array if array.ndim else array.reshape(1) for array in operands.arrays]
        shapes, scalars = (
            [output_shape(problem, operands)],
            () if problem.combine else (operands.fanout,),
        )
        layers = operands.indices.size // (problem.combine or 1)
        return kernel(inputs, shapes, operands.x.dtype, scalars, (groups, layers))

    return run


FAMILY = Family(
    "metal_gather_gemv",
    frozenset({Region.SKINNY}),
    SPACE,
    _why_unsupported,
    _plan,
    _why_illegal,
    _first_guesses,
    sources=(_SOURCE, _COMBINING),
    operation="experts",
    features=FEATURES,
)
