"""What every rewrite shares: it replaces the bare product and keeps MLX's own epilogue."""

from collections.abc import Callable

import mlx.core as mx

from autotune.backends.backend import Backend
from autotune.families.family import Params, Plan
from autotune.ops.matmul import expression
from autotune.ops.matmul.operands import Operands, Weight, row_shape
from autotune.ops.matmul.problem import Matmul


def refusal(problem: Matmul, backend: Backend) -> str | None:
    if problem.extended or problem.group:
        return "rewrites cover one weight in standard precision"
    return None


def recompiling(problem: Matmul, backend: Backend) -> str | None:
    """The refusal of a rewrite that would send a quantized product to another of MLX's kernels."""
    if backend.name == "cuda" and problem.quantization and problem.layout == "nt":
        return "MLX takes up to a minute to compile each tiled kernel, and ours outrun them"
    return None


def plan_from(problem: Matmul, product: Callable[[mx.array, Weight], mx.array]) -> Plan:
    """A plan around `product`, which is given x as MxK, or with its batch dimensions."""

    def run(operands: Operands) -> list[mx.array]:
        x = expression.left(problem, operands)
        if problem.batch == 1:
            x = x.reshape(-1, problem.k)
        y = product(x, operands.weights[0]).reshape(*row_shape(problem, operands.x), problem.n)
        # A product kept in float32 is rounded once, after its epilogue.
        return [expression.finish(problem, [y], operands)[0].astype(operands.x.dtype)]

    return run


def in_float32(weight: Weight) -> Weight:
    """The weight with its floating-point parts widened; packed parts stay as they are."""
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
    """The size of both operands and the output as dense float32."""
    return 4 * (x_count(problem) + weight_count(problem) + output_count(problem))


def output_bytes(problem: Matmul, params: Params) -> int:
    """The scratch of a rewrite that builds its output in pieces."""
    return output_count(problem) * problem.item_bytes
