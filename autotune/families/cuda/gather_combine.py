"""An expert block's last product for few tokens, with the weighted sum and the residual."""

from collections.abc import Iterator

import mlx.core as mx

from autotune.backends.backend import Backend
from autotune.families.cuda import gathering, streaming
from autotune.families.family import Family, Params, Plan
from autotune.ops.experts.operands import Operands, output_shape
from autotune.ops.experts.problem import ExpertProduct
from autotune.ops.matmul.regions import Region

_SOURCE = "cuda/gather_combine.cu"
# Tokens share no reads here, beyond what L2 gives them.
_MOST_TOKENS = 32
_SPACE = {
    "tiles": (1, 2),
    "warps": (1, 2, 3, 4, 6, 8),
    **{name: streaming.SPACE[name] for name in ("unroll", "ahead", "resident")},
}


def refusal(problem: ExpertProduct, backend: Backend) -> str | None:
    if not problem.combine:
        return "it serves products that end in a weighted sum"
    if problem.m > _MOST_TOKENS:
        return f"it covers up to {_MOST_TOKENS} tokens"
    return gathering.refusal(problem, backend)


def _warps(problem: ExpertProduct, params: Params) -> int:
    return params["warps"] * problem.combine


def _across(problem: ExpertProduct, params: Params) -> int:
    return gathering.column_tiles(problem, 16 * params["tiles"])


def objection(problem: ExpertProduct, params: Params, backend: Backend) -> str | None:
    warps, blocks = _warps(problem, params), _across(problem, params)
    shared = streaming.sum_bytes(params, warps, 1)
    return streaming.objection(problem.product(1), params, backend, warps, blocks, shared)


def seeds(problem: ExpertProduct, backend: Backend) -> Iterator[Params]:
    """One token needs every warp that a block can hold, and more tokens fill the card anyway."""
    for warps in sorted(_SPACE["warps"], reverse=problem.m == 1):
        for unroll, ahead, resident in ((1, 0, 32), (2, 0, 32)):
            yield dict(zip(_SPACE, (1, warps, unroll, ahead, resident), strict=True))


def plan(problem: ExpertProduct, params: Params, backend: Backend) -> Plan:
    warps, across = _warps(problem, params), _across(problem, params)
    named = {**streaming.constants(params, warps, 1), "top_k": problem.combine}
    named["float32_scores"] = problem.float32_scores
    shared = streaming.sum_bytes(params, warps, 1)
    kernel = gathering.build(problem, backend, _SOURCE, named, 32 * warps, shared)

    def run(operands: Operands) -> list[mx.array]:
        m, shape = operands.indices.size // problem.combine, output_shape(problem, operands)
        sizes = (m, problem.n, problem.experts)
        return kernel(operands.arrays, [shape], operands.x.dtype, sizes, (across, m))

    return run


FAMILY = Family(
    "cuda_gather_combine",
    frozenset({Region.SKINNY}),
    _SPACE,
    refusal,
    plan,
    objection,
    seeds,
    sources=(_SOURCE,),
    operation="experts",
    features=frozenset({"combine"}),
)
