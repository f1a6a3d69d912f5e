"""Compute the transposed product: libraries often favour one side for the long dimension."""

import mlx.core as mx

from autotune import stock
from autotune.backends import launch
from autotune.backends.backend import Backend
from autotune.families.family import Family, Params, Plan
from autotune.families.rewrites import rewriting
from autotune.ops.matmul import expression
from autotune.ops.matmul.operands import Weight
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region


def why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.quantization:
        return "a quantized weight cannot be the left operand"
    if problem.m == 1 or problem.n == 1:
        return "MLX runs the same vector product either way round"
    return rewriting.view_unsupported(problem, backend)


def plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    def product(x: mx.array, weight: Weight, addend: mx.array | None) -> mx.array:
        right = x.swapaxes(-1, -2)
        if params["copy_x"]:
            right = launch.contiguous(right, backend)
        left = expression.oriented(weight.values, problem.layout[1]).swapaxes(-1, -2)
        if addend is None:
            y = stock.matmul(left, right)
        else:
            y = stock.addmm(mx.atleast_2d(addend).swapaxes(-1, -2), left, right)
        # Left as a transposed view, the output would pass the cost of a copy to its reader.
        return launch.contiguous(y.swapaxes(-1, -2), backend)

    return rewriting.plan_from(problem, product)


def scratch_bytes(problem: Matmul, params: Params) -> int:
    copied = params["copy_x"] * rewriting.x_count(problem)
    return (copied + rewriting.output_count(problem)) * problem.item_bytes


FAMILY = Family(
    "swap",
    frozenset({Region.SKINNY, Region.SPLIT_K, Region.STEEL}),
    {"copy_x": (1, 0)},
    why_unsupported,
    plan,
    scratch_bytes=scratch_bytes,
    operation="matmul",
)
