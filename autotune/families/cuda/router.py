"""A router's gates, top-k and scores in one launch, where MLX makes five or more."""

from math import prod

import mlx.core as mx

from autotune.backends import cuda
from autotune.backends.backend import Backend
from autotune.families import routers
from autotune.families.cuda import launching
from autotune.families.family import Family, Params, Plan
from autotune.ops.problem import cdiv
from autotune.ops.router.operands import Operands, output_dtypes, output_shapes
from autotune.ops.router.problem import Router

_SOURCE = "cuda/router.cu"
# MLX keeps arrays of up to this size in the host's memory, where every block's read would be slow.
_HOST_BYTES = 8


def refusal(problem: Router, backend: Backend) -> str | None:
    return routers.refusal(problem) or launching.card_refusal(backend)


def constants(problem: Router) -> dict[str, int]:
    """What router.cuh needs."""
    floats = {"GUARD_BITS": problem.guard, "FACTOR_BITS": problem.factor}
    return routers.constants(problem) | {name: cuda.float_bits(v) for name, v in floats.items()}


def shared_bytes(problem: Router) -> int:
    """`Choosing` in router.cuh."""
    return 4 * (2 * problem.experts + problem.top_k + problem.groups)


def launch(problem: Router, kernel: cuda.Kernel) -> Plan:
    """A block for each token. An output that is too small to be on the card is cut from more."""
    dtypes = output_dtypes(problem)

    def run(operands: Operands) -> list[mx.array]:
        shapes = output_shapes(problem, operands)
        padded = [
            (shape[0] * (_HOST_BYTES // (prod(shape) * dtype.size) + 1), *shape[1:])
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ]
        outputs = kernel(operands.arrays, padded, dtypes, (), (operands.tokens, 1))
        pairs = zip(outputs, shapes, strict=True)
        return [y if y.shape == shape else y[: shape[0]] for y, shape in pairs]

    return run


def plan(problem: Router, params: Params, backend: Backend) -> Plan:
    threads = 32 * cdiv(problem.experts, 32)
    named = {**launching.element_constants(problem.dtype), **constants(problem), "THREADS": threads}
    return launch(problem, cuda.build(backend, _SOURCE, named, threads, shared_bytes(problem)))


FAMILY = Family(
    "cuda_router", frozenset(), {}, refusal, plan, sources=(_SOURCE,), operation="router"
)
