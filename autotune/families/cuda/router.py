"""Runs a router's gates, top-k and scores in one launch, optionally with its norm and product.

Parameters, with the product:
    unroll: Chunks of K that a warp asks for at once.
"""

from collections.abc import Sequence
from typing import TypeVar

import mlx.core as mx

from autotune.backends import cuda, shared_buffer
from autotune.backends.backend import Backend
from autotune.families import routers
from autotune.families.cuda import launching, streaming
from autotune.families.family import Family, Params, Plan
from autotune.ops.problem import cdiv
from autotune.ops.router.operands import Operands, output_dtypes, output_shapes
from autotune.ops.router.problem import FEATURES, Router

T = TypeVar("T")

_SOURCE = "cuda/router.cu"


def why_unsupported(problem: Router, backend: Backend) -> str | None:
    return routers.why_unsupported(problem) or launching.card_unsupported(backend)


def constants(problem: Router) -> dict[str, int]:
    """Return the constants that router.cuh needs."""
    floats = {"GUARD_BITS": problem.guard, "FACTOR_BITS": problem.factor}
    bits = {name: cuda.float_bits(value) for name, value in floats.items()}
    return {**routers.constants(problem), **bits, "EXPERT_SCALES": problem.scaled}


def shared_bytes(problem: Router) -> int:
    """Return the size of `Choosing` in router.cuh."""
    return 4 * (2 * problem.experts + problem.top_k + problem.groups)


def _rotated(items: Sequence[T], by: int = 2) -> list[T]:
    """Order the outputs as the buffer does, where the normed rows go first to need no offset."""
    return [*items[by:], *items[:by]]


def _plan_from(problem: Router, kernel: cuda.Kernel) -> Plan:
    """Plan a launch with a block for each token, and one buffer for all the outputs."""
    dtypes = _rotated(output_dtypes(problem))

    def run(operands: Operands) -> list[mx.array]:
        shapes = _rotated(output_shapes(problem, operands))
        whole = shared_buffer.buffer_shape(shapes, dtypes)
        blocks = operands.tokens, 1 + problem.shared_gate
        [buffer] = kernel(operands.arrays, [whole], dtypes[0], (), blocks)
        return _rotated(shared_buffer.cut(buffer, shapes, dtypes), -2)

    return run


def plan(problem: Router, params: Params, backend: Backend) -> Plan:
    threads = 32 * cdiv(problem.experts, 32)
    named = {**launching.element_constants(problem.dtype), **constants(problem), "THREADS": threads}
    return _plan_from(problem, cuda.build(backend, _SOURCE, named, threads, shared_bytes(problem)))


ROUTER = Family(
    "cuda_router",
    frozenset(),
    {},
    why_unsupported,
    plan,
    sources=(_SOURCE,),
    operation="router",
    features=frozenset({"scaled"}),
)


_PRODUCT_SOURCE = "cuda/router_product.cu"
# One block reads the whole weight, so it takes all the warps that it can have.
_WARPS, _TEAM_EXPERTS = 32, 16


def _product_unsupported(problem: Router, backend: Backend) -> str | None:
    if problem.experts > _WARPS * _TEAM_EXPERTS:
        return f"it covers up to {_WARPS * _TEAM_EXPERTS} experts"
    reason = routers.product_unsupported(problem)
    return reason or launching.tensor_core_unsupported(problem.product, backend)


def _product_illegal(problem: Router, params: Params, backend: Backend) -> str | None:
    registers = 24 + 2 * params["unroll"] * (launching.run_registers(problem.product) - 1)
    return launching.block_illegal(backend, problem.tokens, 32 * _WARPS, registers, 0)


def _product_guesses(problem: Router, backend: Backend) -> list[Params]:
    return [{"unroll": 4}, {"unroll": 2}]


def _product_plan(problem: Router, params: Params, backend: Backend) -> Plan:
    teams = cdiv(problem.experts, _TEAM_EXPERTS)
    point = {**params, "tiles": 1, "warps": _WARPS // teams, "ahead": 0, "resident": _WARPS}
    warps = teams * point["warps"]
    named = {**streaming.constants(problem.normed_product, point, _WARPS, 1), **constants(problem)}
    # The sums and squares of each warp, the row, and up to 16 bytes of padding.
    shared = 516 * warps + 2 * problem.k + shared_bytes(problem) + 16
    product = problem.normed_product
    kernel = launching.build(product, backend, _PRODUCT_SOURCE, named, 32 * warps, shared)
    return _plan_from(problem, kernel)


PRODUCT = Family(
    "cuda_router_product",
    frozenset({"elementwise"}),
    {"unroll": (1, 2, 4)},
    _product_unsupported,
    _product_plan,
    _product_illegal,
    _product_guesses,
    sources=(_PRODUCT_SOURCE,),
    operation="router",
    features=FEATURES,
)
