"""Runs a router's gates, top-k and scores in one launch, optionally with its norm and product.

Parameters, with the product:
    outputs: Experts that a simdgroup takes at a time.
    simdgroups: Simdgroups in a threadgroup.
"""

import mlx.core as mx

from autotune.backends import metal
from autotune.backends.backend import Backend
from autotune.families import routers
from autotune.families.family import Family, Params, Plan
from autotune.families.metal import constraints, launch
from autotune.ops.problem import cdiv
from autotune.ops.router.operands import Operands, output_dtypes, output_shapes
from autotune.ops.router.problem import FEATURES, Router

_SOURCE = "metal/router.metal"
# Every pipeline can have this many, whatever registers it needs.
_MOST_SIMDGROUPS = 8
_OUTPUTS = ("indices", "scores", "normed", "logits", "shared_gates")
_BODY = """
threadgroup float gates[autotune::EXPERTS + autotune::TOP_K];
threadgroup uint keys[autotune::EXPERTS + autotune::GROUPS];
const long token = long(threadgroup_position_in_grid.y);
const int worker = int(thread_index_in_threadgroup);
{}
const long first = token * autotune::TOP_K;
autotune::choose(gates, keys, {}, indices + first, scores + first, worker);
"""
# Each score was written by the thread that scales it, but its index was not.
_SCALE = """threadgroup_barrier(mem_flags::mem_device);
for (long at = first + worker; at < first + autotune::TOP_K; at += autotune::THREADS) {
  scores[at] = static_cast<autotune::Score>(float(scores[at]) * float(expert_scales[indices[at]]));
}
"""
_READ = "autotune::read_logits(x + token * autotune::EXPERTS, gates, worker);"


def _why_unsupported(problem: Router, backend: Backend) -> str | None:
    return routers.why_unsupported(problem)


def _plan_from(
    problem: Router,
    backend: Backend,
    simdgroups: int,
    source: str,
    declarations: str,
    inputs: tuple[str, ...],
    logits: str,
) -> Plan:
    """Plan a kernel in which the statements `logits` fill `gates` from its `inputs`."""
    constants = {**routers.constants(problem), "GUARD": problem.guard, "FACTOR": problem.factor}
    declarations += metal.declarations({"Score": metal.TYPES[problem.score_dtype]}, constants)
    dtypes = output_dtypes(problem)
    body = _BODY.format(logits, "correction" if problem.corrected else "nullptr")
    inputs += ("correction",) * problem.corrected + ("expert_scales",) * problem.scaled
    body, outputs = body + _SCALE * problem.scaled, _OUTPUTS[: len(dtypes)]
    kernel = metal.build(backend, source, declarations, body, inputs, outputs, 32 * simdgroups)

    def run(operands: Operands) -> list[mx.array]:
        shapes = output_shapes(problem, operands)
        return kernel(operands.arrays, shapes, dtypes, (), (operands.tokens, 1))

    return run


def _plan(problem: Router, params: Params, backend: Backend) -> Plan:
    simdgroups = min(cdiv(problem.experts, 32), _MOST_SIMDGROUPS)
    known = metal.declarations({"T": metal.TYPES[problem.dtype]}, {"SIMDGROUPS": simdgroups})
    return _plan_from(problem, backend, simdgroups, _SOURCE, known, ("x",), _READ)


ROUTER = Family(
    "metal_router",
    frozenset(),
    {},
    _why_unsupported,
    _plan,
    sources=(_SOURCE,),
    operation="router",
    features=frozenset({"scaled"}),
)


_PRODUCT_SOURCE = "metal/router_product.metal"
_GATE_SOURCE = "metal/router_shared_gate.metal"
_GATE = "autotune::compute_shared_gate(operands, shared_gates + token, row, worker);\n"
_SHORTEST_VECTOR = 8
_COMPUTE = """
operands.x += token * autotune::K;
threadgroup autotune::T row[autotune::K];
threadgroup float squares[autotune::SIMDGROUPS];
autotune::compute_logits(
    operands,
    normed + token * autotune::K,
    logits + token * autotune::EXPERTS,
    row,
    squares,
    gates,
    worker);
"""


def _product_unsupported(problem: Router, backend: Backend) -> str | None:
    return routers.product_unsupported(problem) or constraints.standard_unsupported(problem.product)


def _tiling(problem: Router, params: Params) -> launch.Tiling:
    run = constraints.shortest_run(problem.quantization) if problem.quantization else 1
    # A shared gate's weight is none of the tiles that the simdgroups share out.
    tiles = cdiv(problem.experts, params["outputs"])
    constants = {"VECTOR": max(run, _SHORTEST_VECTOR), "COLUMN_TILES": tiles}
    source = _GATE_SOURCE if problem.shared_gate else _PRODUCT_SOURCE
    return launch.Tiling(source, 1, params["outputs"], params["simdgroups"], constants=constants)


def _product_illegal(problem: Router, params: Params, backend: Backend) -> str | None:
    if params["simdgroups"] > 8 and params["outputs"] * params["simdgroups"] > problem.experts:
        return "some simdgroups would have no expert"
    return constraints.limit_illegal(_tiling(problem, params), backend)


def _product_guesses(problem: Router, backend: Backend) -> list[Params]:
    return [{"outputs": outputs, "simdgroups": _MOST_SIMDGROUPS} for outputs in (4, 2)]


def _product_plan(problem: Router, params: Params, backend: Backend) -> Plan:
    one, tiling = problem.normed_product.at(1), _tiling(problem, params)
    inputs = list(launch.input_bindings(one))
    widths = [(str(width), f"weights[{i}].width") for i, width in enumerate(one.widths)]
    logits = launch.operand_lines([*inputs, *widths, ("1", "m")]) + _COMPUTE
    logits += _GATE * problem.shared_gate
    names, known = tuple(name for name, _ in inputs), launch.declarations(one, tiling)
    return _plan_from(problem, backend, tiling.simdgroups, tiling.source, known, names, logits)


PRODUCT = Family(
    "metal_router_product",
    frozenset({"elementwise"}),
    {"outputs": (2, 4), "simdgroups": (8, 16, 32)},
    _product_unsupported,
    _product_plan,
    _product_illegal,
    _product_guesses,
    sources=(_PRODUCT_SOURCE, _GATE_SOURCE),
    operation="router",
    features=FEATURES,
)
