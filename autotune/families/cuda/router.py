"""A router's gates, top-k and scores in one launch, where MLX makes five or more."""

from collections.abc import Sequence
from typing import TypeVar

import mlx.core as mx

from autotune.backends import cuda, shared_buffer
from autotune.backends.backend import Backend
from autotune.families import routers
from autotune.families.cuda import launching
from autotune.families.family import Family, Params, Plan
from autotune.ops.problem import cdiv
from autotune.ops.router.operands import Operands, output_dtypes, output_shapes
from autotune.ops.router.problem import Router

T = TypeVar("T")

_SOURCE = "cuda/router.cu"


def why_unsupported(problem: Router, backend: Backend) -> str | None:
    return routers.why_unsupported(problem) or launching.card_unsupported(backend)


def constants(problem: Router) -> dict[str, int]:
    """What router.cuh needs."""
    floats = {"GUARD_BITS": problem.guard, "FACTOR_BITS": problem.factor}
    return routers.constants(problem) | {name: cuda.float_bits(v) for name, v in floats.items()}


def shared_bytes(problem: Router) -> int:
    """`Choosing` in router.cuh."""
    return 4 * (2 * problem.experts + problem.top_k + problem.groups)


def _swapped(items: Sequence[T]) -> list[T]:
    """From the outputs' order to the buffer's, or back. Its normed rows are read with no offset."""
    return [*items[2:], *items[:2]]


def launch(problem: Router, kernel: cuda.Kernel) -> Plan:
    """A block for each token, and one buffer for all the outputs."""
    dtypes = _swapped(output_dtypes(problem))

    def run(operands: Operands) -> list[mx.array]:
        shapes = _swapped(output_shapes(problem, operands))
        whole = shared_buffer.buffer_shape(shapes, dtypes)
        [buffer] = kernel(operands.arrays, [whole], dtypes[0], (), (operands.tokens, 1))
        return _swapped(shared_buffer.cut(buffer, shapes, dtypes))

    return run


def plan(problem: Router, params: Params, backend: Backend) -> Plan:
    threads = 32 * cdiv(problem.experts, 32)
    named = {**launching.element_constants(problem.dtype), **constants(problem), "THREADS": threads}
    return launch(problem, cuda.build(backend, _SOURCE, named, threads, shared_bytes(problem)))


FAMILY = Family(
    "cuda_router", frozenset(), {}, why_unsupported, plan, sources=(_SOURCE,), operation="router"
)
