"""Helps a rewrite to replace one of MLX's products, and keep the steps that follow it."""

from collections.abc import Callable

import mlx.core as mx

from autotune import stock
from autotune.backends.backend import Backend
from autotune.families.family import Params, Plan
from autotune.ops.arrays import waiting_for
from autotune.ops.matmul import expression
from autotune.ops.matmul.operands import Operands, Weight, row_shape
from autotune.ops.matmul.problem import Matmul

# Takes x, the weight and the addend that stock folds into the product, if there is one. In float16
# the addend must go in before the sum is rounded, since the sum alone may be out of range.
Product = Callable[[mx.array, Weight, mx.array | None], mx.array]


def why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.extended or problem.group:
        return "rewrites cover one weight in standard precision"
    return None


def view_unsupported(problem: Matmul, backend: Backend) -> str | None:
    """Say why a rewrite cannot pass the caller's own weight to another of MLX's kernels."""
    if backend.name == "cuda":
        # Python cannot see where a view starts, and copying a weight would cost more than it gains.
        return "MLX's CUDA kernels fail on a weight that is a misaligned view"
    return why_unsupported(problem, backend)


def multiply(problem: Matmul, x: mx.array, weight: Weight, addend: mx.array | None) -> mx.array:
    """Multiply as stock does."""
    if addend is None:
        return expression.product(problem, x, weight)
    return stock.addmm(addend, x, expression.oriented(weight.values, problem.layout[1]))


def plan_from(problem: Matmul, product: Product) -> Plan:
    """Build a plan around `product`, which is given x as MxK, or with its batch dimensions."""

    def run(operands: Operands) -> list[mx.array]:
        x, (weight,), addend = expression.left(problem, operands), operands.weights, None
        if problem.batch == 1:
            x = x.reshape(-1, problem.k)
        if weight.bias is not None and not problem.quantization:
            addend, operands = weight.bias, operands._replace(weights=(weight._replace(bias=None),))
        elif operands.residual is not None and problem.op == "addmm":
            addend = operands.residual.reshape(*x.shape[:-1], problem.n)
            operands = operands._replace(residual=None)
        y = product(x, weight, addend).reshape(*row_shape(problem, operands.x), problem.n)
        # A product kept in float32 is rounded once, after its epilogue.
        return [expression.finish(problem, [y], operands)[0].astype(operands.x.dtype)]

    return run


def after(x: mx.array, weight: Weight, backend: Backend) -> Weight:
    """Make the weight depend on x, so that the clock on CUDA sees its conversion."""
    if backend.name != "cuda":
        return weight
    if weight.scales is None:
        return weight._replace(values=waiting_for(x, weight.values))
    return weight._replace(scales=waiting_for(x, weight.scales))


def in_float32(weight: Weight) -> Weight:
    """Widen a weight's floating-point parts. Packed parts stay as they are."""
    return Weight(
        *(
            part.astype(mx.float32)
            if part is not None and mx.issubdtype(part.dtype, mx.floating)
            else part
            for part in weight
        )
    )


def x_count(problem: Matmul) -> int:
    return problem.batch * problem.m * problem.k


def weight_count(problem: Matmul) -> int:
    return problem.batch * problem.n * problem.k


def output_count(problem: Matmul) -> int:
    return problem.batch * problem.m * problem.n


def float32_bytes(problem: Matmul) -> int:
    """Count the bytes of both operands and the output as dense float32."""
    return 4 * (x_count(problem) + weight_count(problem) + output_count(problem))


def output_bytes(problem: Matmul, params: Params) -> int:
    """Count the temporary bytes of a rewrite that builds its output in pieces."""
    return output_count(problem) * problem.item_bytes
