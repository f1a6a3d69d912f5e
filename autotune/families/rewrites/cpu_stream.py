"""Run a tiny product on the CPU stream, where it needs no GPU launch."""

import mlx.core as mx

from autotune.backends.backend import Backend
from autotune.families.family import Family, Params, Plan
from autotune.families.rewrites import rewriting
from autotune.ops.matmul import expression
from autotune.ops.matmul.operands import Operands
from autotune.ops.matmul.problem import Matmul

# One core does about this much in the time of a few GPU launches.
_MOST_FLOPS = 2**20


def why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if backend.target == mx.cpu:
        return "the product runs on the CPU already"
    if problem.flops > _MOST_FLOPS:
        return "the product is too large for one CPU core to beat a launch"
    return rewriting.why_unsupported(problem, backend)


def plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    def run(operands: Operands) -> list[mx.array]:
        with mx.stream(mx.cpu):
            return expression.evaluate(problem, operands)

    return run


FAMILY = Family("cpu_stream", frozenset(), {}, why_unsupported, plan, operation="matmul")
