"""A router with its norm and its product in one launch, by one block for each token.

Parameters:
    unroll: Chunks of K that a warp asks for at once.
"""

from dataclasses import replace

from autotune.backends.backend import Backend
from autotune.families import routers
from autotune.families.cuda import launching, router, streaming
from autotune.families.family import Family, Params, Plan
from autotune.ops.problem import cdiv
from autotune.ops.router.problem import Router

_SOURCE = "cuda/router_product.cu"
# One block reads the whole weight, so it takes all the warps that it can have.
_WARPS, _TEAM_EXPERTS = 32, 16


def why_unsupported(problem: Router, backend: Backend) -> str | None:
    if problem.experts > _WARPS * _TEAM_EXPERTS:
        return f"it covers up to {_WARPS * _TEAM_EXPERTS} experts"
    reason = routers.product_unsupported(problem)
    return reason or launching.tensor_core_unsupported(problem.product, backend)


def why_illegal(problem: Router, params: Params, backend: Backend) -> str | None:
    registers = 24 + 2 * params["unroll"] * (launching.run_registers(problem.product) - 1)
    return launching.block_illegal(backend, problem.tokens, 32 * _WARPS, registers, 0)


def first_guesses(problem: Router, backend: Backend) -> list[Params]:
    return [{"unroll": 4}, {"unroll": 2}]


def plan(problem: Router, params: Params, backend: Backend) -> Plan:
    teams = cdiv(problem.experts, _TEAM_EXPERTS)
    point = {**params, "tiles": 1, "warps": _WARPS // teams, "ahead": 0, "resident": _WARPS}
    warps = teams * point["warps"]
    named = {**streaming.constants(point, _WARPS, 1), **router.constants(problem)}
    # The sums and squares of each warp, the row, and up to 16 bytes of padding.
    shared = 516 * warps + 2 * problem.k + router.shared_bytes(problem) + 16
    product = replace(problem.product, norm=problem.norm)
    kernel = launching.build(product, backend, _SOURCE, named, 32 * warps, shared)
    return router.launch(problem, kernel)


FAMILY = Family(
    "cuda_router_product",
    frozenset({"elementwise"}),
    {"unroll": (1, 2, 4)},
    why_unsupported,
    plan,
    why_illegal,
    first_guesses,
    sources=(_SOURCE,),
    operation="router",
    features=frozenset({"product"}),
)
