"""A router's top-k and scores in one launch, where MLX sorts, gathers, sums and divides."""

from math import prod

import mlx.core as mx

from autotune.backends import cuda
from autotune.backends.backend import Backend
from autotune.families import routers
from autotune.families.cuda import launching
from autotune.families.family import Family, Params, Plan
from autotune.ops.problem import cdiv
from autotune.ops.router.operation import Operands, output_shapes
from autotune.ops.router.problem import Router

_SOURCE = "cuda/router.cu"
# MLX keeps arrays of up to 8 bytes in the host's memory, where every block's read would be slow.
_FEWEST_ON_DEVICE = 5


def refusal(problem: Router, backend: Backend) -> str | None:
    return routers.refusal(problem) or launching.card_refusal(backend)


def plan(problem: Router, params: Params, backend: Backend) -> Plan:
    threads = 32 * cdiv(problem.experts, 32)
    named = launching.element_constants(problem.dtype) | routers.constants(problem)
    kernel = cuda.build(backend, _SOURCE, {**named, "THREADS": threads}, threads, 8 * threads)

    def run(operands: Operands) -> list[mx.array]:
        gates, shapes = operands.gates, output_shapes(problem, operands)
        blocks = (gates.size // problem.experts, 1)
        dtypes, count = (mx.uint32, gates.dtype), prod(shapes[0])
        if count >= _FEWEST_ON_DEVICE:
            return kernel([gates], shapes, dtypes, (), blocks)
        padded = kernel([gates], [(_FEWEST_ON_DEVICE,)] * 2, dtypes, (), blocks)
        return [y[:count].reshape(shape) for y, shape in zip(padded, shapes, strict=True)]

    return run


FAMILY = Family(
    "cuda_router", frozenset(), {}, refusal, plan, sources=(_SOURCE,), operation="router"
)
