"""A router with its norm and its product in one launch, by one threadgroup for each token.

Parameters:
    outputs: Experts that a simdgroup takes at a time.
    simdgroups: Simdgroups in a threadgroup.
"""

from dataclasses import replace

from autotune.backends.backend import Backend
from autotune.families import routers
from autotune.families.family import Family, Params, Plan
from autotune.families.metal import constraints, launch, router
from autotune.ops.router.problem import Router

_SOURCE = "metal/router_product.metal"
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


def _why_unsupported(problem: Router, backend: Backend) -> str | None:
    return routers.product_unsupported(problem) or constraints.standard_unsupported(problem.product)


def _tiling(problem: Router, params: Params) -> launch.Tiling:
    run = constraints.shortest_run(problem.quantization) if problem.quantization else 1
    constants = {"VECTOR": max(run, _SHORTEST_VECTOR)}
    return launch.Tiling(_SOURCE, 1, params["outputs"], params["simdgroups"], constants=constants)


def _why_illegal(problem: Router, params: Params, backend: Backend) -> str | None:
    if params["simdgroups"] > 8 and params["outputs"] * params["simdgroups"] > problem.experts:
        return "some simdgroups would have no expert"
    return constraints.limit_illegal(_tiling(problem, params), backend)


def _first_guesses(problem: Router, backend: Backend) -> list[Params]:
    """One core does all the work, so it should have as many loads in flight as it can."""
    return [{"outputs": 4, "simdgroups": count} for count in (32, 16, 8)]


def _plan(problem: Router, params: Params, backend: Backend) -> Plan:
    one, tiling = replace(problem.product, m=1, norm=problem.norm), _tiling(problem, params)
    inputs = list(launch.input_bindings(one))
    bindings = [*inputs, (str(problem.experts), "weights[0].width"), ("1", "m")]
    logits = launch.operand_lines(bindings) + _COMPUTE
    names, known = tuple(name for name, _ in inputs), launch.declarations(one, tiling)
    return router.launch(problem, backend, tiling.simdgroups, _SOURCE, known, names, logits)


FAMILY = Family(
    "metal_router_product",
    frozenset({"elementwise"}),
    {"outputs": (2, 4), "simdgroups": (8, 16, 32)},
    _why_unsupported,
    _plan,
    _why_illegal,
    _first_guesses,
    sources=(_SOURCE,),
    operation="router",
    features=frozenset({"product"}),
)
