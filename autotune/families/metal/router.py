"""A router's gates, top-k and scores in one launch, where MLX makes five or more."""

import mlx.core as mx

from autotune.backends import metal
from autotune.backends.backend import Backend
from autotune.families import routers
from autotune.families.family import Family, Params, Plan
from autotune.ops.problem import cdiv
from autotune.ops.router.operands import Operands, output_dtypes, output_shapes
from autotune.ops.router.problem import Router

_SOURCE = "metal/router.metal"
# Every pipeline can have this many, whatever registers it needs.
_MOST_SIMDGROUPS = 8
_OUTPUTS = ("indices", "scores", "normed", "logits")
_BODY = """
threadgroup float gates[autotune::EXPERTS + autotune::TOP_K];
threadgroup uint keys[autotune::EXPERTS + autotune::GROUPS];
const long token = long(threadgroup_position_in_grid.y);
const int worker = int(thread_index_in_threadgroup);
{}
const long first = token * autotune::TOP_K;
autotune::choose(gates, keys, {}, indices + first, scores + first, worker);
"""
_READ = "autotune::read_logits(x + token * autotune::EXPERTS, gates, worker);"


def _why_unsupported(problem: Router, backend: Backend) -> str | None:
    return routers.why_unsupported(problem)


def launch(
    problem: Router,
    backend: Backend,
    simdgroups: int,
    source: str,
    declarations: str,
    inputs: tuple[str, ...],
    logits: str,
) -> Plan:
    """The plan of a kernel whose statements `logits` fill `gates` from its `inputs`."""
    constants = {**routers.constants(problem), "GUARD": problem.guard, "FACTOR": problem.factor}
    declarations += metal.declarations({"Score": metal.TYPES[problem.score_dtype]}, constants)
    dtypes = output_dtypes(problem)
    body = _BODY.format(logits, "correction" if problem.corrected else "nullptr")
    inputs, outputs = inputs + ("correction",) * problem.corrected, _OUTPUTS[: len(dtypes)]
    kernel = metal.build(backend, source, declarations, body, inputs, outputs, 32 * simdgroups)

    def run(operands: Operands) -> list[mx.array]:
        shapes = output_shapes(problem, operands)
        return kernel(operands.arrays, shapes, dtypes, (), (operands.tokens, 1))

    return run


def _plan(problem: Router, params: Params, backend: Backend) -> Plan:
    simdgroups = min(cdiv(problem.experts, 32), _MOST_SIMDGROUPS)
    known = metal.declarations({"T": metal.TYPES[problem.dtype]}, {"SIMDGROUPS": simdgroups})
    return launch(problem, backend, simdgroups, _SOURCE, known, ("x",), _READ)


FAMILY = Family(
    "metal_router", frozenset(), {}, _why_unsupported, _plan, sources=(_SOURCE,), operation="router"
)
