"""A router's top-k and scores in one launch, where MLX sorts, gathers, sums and divides."""

import mlx.core as mx

from autotune.backends import metal, sources
from autotune.backends.backend import Backend
from autotune.families import routers
from autotune.families.family import Family, Params, Plan
from autotune.ops.formats import DTYPES
from autotune.ops.problem import cdiv
from autotune.ops.router.operation import Operands, output_shapes
from autotune.ops.router.problem import Router

_SOURCE = "metal/router.metal"
# Every pipeline can have this many, whatever registers it needs.
_MOST_SIMDGROUPS = 8
_BODY = """
threadgroup uint keys[autotune::EXPERTS];
threadgroup float chosen[autotune::TOP_K];
const long token = long(threadgroup_position_in_grid.y);
autotune::pick_experts(
    gates + token * autotune::EXPERTS,
    indices + token * autotune::TOP_K,
    scores + token * autotune::TOP_K,
    keys,
    chosen,
    int(thread_index_in_threadgroup));
"""


def _refusal(problem: Router, backend: Backend) -> str | None:
    return routers.refusal(problem)


def _plan(problem: Router, params: Params, backend: Backend) -> Plan:
    simdgroups = min(cdiv(problem.experts, 32), _MOST_SIMDGROUPS)
    constants = {**routers.constants(problem), "SIMDGROUPS": simdgroups}
    header = metal.declarations({"T": metal.TYPES[problem.dtype]}, constants)
    kernel = metal.Kernel(
        "autotune_router", ("gates",), ("indices", "scores"), header + sources.read(_SOURCE), _BODY
    )
    launch = metal.launcher(backend, kernel, 32 * simdgroups, (mx.uint32, DTYPES[problem.dtype]))

    def run(operands: Operands) -> list[mx.array]:
        tokens = operands.gates.size // problem.experts
        return launch(operands.arrays, output_shapes(problem, operands), tokens, 1)

    return run


FAMILY = Family(
    "metal_router", frozenset(), {}, _refusal, _plan, sources=(_SOURCE,), operation="router"
)
