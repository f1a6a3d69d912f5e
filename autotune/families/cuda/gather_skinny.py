"""An expert product for few tokens in any order, which reads each chosen expert once."""

from collections.abc import Iterator

import mlx.core as mx

from autotune.backends.backend import Backend
from autotune.families.cuda import gathering, streaming
from autotune.families.family import Family, Params, Plan
from autotune.ops.experts.operands import Operands, output_shape
from autotune.ops.experts.problem import GATES, ExpertProduct
from autotune.ops.matmul.regions import Region
from autotune.ops.problem import cdiv

_SOURCE = "cuda/gather_skinny.cu"
# Every block reads every index, which a grouped GEMM spares sorted rows.
_MOST_CHOICES, _MOST_SORTED = 1024, 256


def why_unsupported(problem: ExpertProduct, backend: Backend) -> str | None:
    if problem.m > (most := _MOST_SORTED if problem.sorted else _MOST_CHOICES):
        return f"it covers up to {most} choices of an expert"
    return gathering.why_unsupported(problem, backend)


def _warps(params: Params) -> int:
    return params["warps"] * params["wn"]


def _across(problem: ExpertProduct, params: Params) -> int:
    return gathering.column_tiles(problem, 16 * params["tiles"] * params["wn"])


def _shared_bytes(problem: ExpertProduct, params: Params) -> int:
    """The sums of warps that share K, and the list of an expert's choices."""
    sharing = _warps(params) if params["warps"] > 1 else 0
    return streaming.sum_bytes(params, sharing, params["bm"] // 8) + 32 + 64 * cdiv(problem.m, 32)


def why_illegal(problem: ExpertProduct, params: Params, backend: Backend) -> str | None:
    if params["bm"] > max(8, min(4 * problem.rows_each, problem.m)):
        return "few experts would get so many rows"
    one, shared = problem.product(params["bm"]), _shared_bytes(problem, params)
    return streaming.why_illegal(
        one, params, backend, _warps(params), _across(problem, params), shared
    )


def first_guesses(problem: ExpertProduct, backend: Backend) -> Iterator[Params]:
    bm = next((height for height in (8, 16) if 2 * problem.rows_each <= height), 32)
    for point in streaming.first_guesses(
        problem.product(bm), min(problem.m, problem.experts), backend
    ):
        yield {**point, "bm": bm}


def plan(problem: ExpertProduct, params: Params, backend: Backend) -> Plan:
    warps, across = _warps(params), _across(problem, params)
    named = {**streaming.constants(params, warps, params["bm"] // 8), "rounds": cdiv(problem.m, 32)}
    shared = _shared_bytes(problem, params)
    kernel = gathering.build(problem, backend, _SOURCE, named, 32 * warps, shared)

    def run(operands: Operands) -> list[mx.array]:
        m, shape = operands.indices.size, output_shape(problem, operands)
        sizes = (m, *[problem.n] * problem.stacks, problem.experts, operands.fanout)
        blocks = (across, min(m, problem.experts))
        inputs, starts = gathering.routed_inputs(operands)
        return kernel(inputs, [shape], operands.x.dtype, (*sizes, *starts), blocks)

    return run


FAMILY = Family(
    "cuda_gather_skinny",
    frozenset({Region.SKINNY}),
    {"bm": (8, 16, 32), **streaming.SPACE},
    why_unsupported,
    plan,
    why_illegal,
    first_guesses,
    sources=(_SOURCE,),
    operation="experts",
    features=frozenset(GATES),
)
