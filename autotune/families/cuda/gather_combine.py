"""An expert block's last product for few tokens, with the weighted sum and the residual."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import mlx.core as mx

from autotune.backends.backend import Backend
from autotune.families.cuda import gathering, streaming
from autotune.families.family import Family, Params, Plan
from autotune.ops.experts.operands import Operands, output_shape
from autotune.ops.experts.problem import ExpertProduct
from autotune.ops.matmul.regions import Region
from autotune.ops.problem import cdiv

_SOURCE = "cuda/gather_combine.cu"
# Only the tokens of one block share their reads of an expert.
_MOST_TOKENS = 32
# Each of a block's choices takes one lane of a warp.
_LANES = 32
_SPACE = {
    "bm": (1, 2, 4, 8),
    "tiles": (1, 2),
    "warps": (1, 2, 4, 8, 12, 16, 24, 32),
    **{name: streaming.SPACE[name] for name in ("unroll", "ahead", "resident")},
}


def why_unsupported(problem: ExpertProduct, backend: Backend) -> str | None:
    if not problem.combine:
        return "it serves products that end in a weighted sum"
    if problem.m > _MOST_TOKENS or problem.combine > _LANES:
        return f"it covers up to {_MOST_TOKENS} tokens, with up to {_LANES} choices each"
    return gathering.why_unsupported(problem, backend)


def _across(problem: ExpertProduct, params: Params) -> int:
    return gathering.column_tiles(problem, 16 * params["tiles"])


def _heights(problem: ExpertProduct) -> list[int]:
    return [bm for bm in _SPACE["bm"] if bm < 2 * problem.m and bm * problem.combine <= _LANES]


def why_illegal(problem: ExpertProduct, params: Params, backend: Backend) -> str | None:
    if params["bm"] not in _heights(problem):
        return f"a block has no more tokens than the step, and at most {_LANES} choices"
    warps, blocks = params["warps"], _across(problem, params)
    # The warps share the passes of all the choices, as if their rows lay end to end.
    one = replace(problem, k=problem.k * problem.combine).product(1)
    shared = streaming.sum_bytes(params, warps, 1)
    return streaming.why_illegal(one, params, backend, warps, blocks, shared)


def first_guesses(problem: ExpertProduct, backend: Backend) -> Iterator[Params]:
    """Tall blocks read least. Each has as many warps as leave room for all the blocks at once."""
    for rank, unroll, bm in product(range(len(_SPACE["warps"])), (2, 1), _heights(problem)[::-2]):
        blocks = gathering.column_tiles(problem, 16) * cdiv(problem.m, bm)
        room = max(4, 32 // cdiv(blocks, backend.device.cores))
        warps = sorted(_SPACE["warps"], key=lambda count: (count > room, abs(count - room)))[rank]
        yield dict(zip(_SPACE, (bm, 1, warps, unroll, 0, 32), strict=True))


def plan(problem: ExpertProduct, params: Params, backend: Backend) -> Plan:
    warps, across = params["warps"], _across(problem, params)
    named = {**streaming.constants(params, warps, 1), "top_k": problem.combine}
    named["float32_scores"] = problem.float32_scores
    shared = streaming.sum_bytes(params, warps, 1)
    kernel = gathering.build(problem, backend, _SOURCE, named, 32 * warps, shared)

    def run(operands: Operands) -> list[mx.array]:
        m, shape = operands.indices.size // problem.combine, output_shape(problem, operands)
        sizes, blocks = (m, problem.n, problem.experts), (across, cdiv(m, params["bm"]))
        inputs, starts = gathering.routed_inputs(operands)
        return kernel(inputs, [shape], operands.x.dtype, (*sizes, *starts), blocks)

    return run


FAMILY = Family(
    "cuda_gather_combine",
    frozenset({Region.SKINNY}),
    _SPACE,
    why_unsupported,
    plan,
    why_illegal,
    first_guesses,
    sources=(_SOURCE,),
    operation="experts",
    features=frozenset({"combine"}),
)
