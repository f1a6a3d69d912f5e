"""The unfused form of a fused problem: what runs when it has no winner, and what it must beat."""

from collections.abc import Sequence

import mlx.core as mx

from autotune.ops.matmul import expression
from autotune.ops.matmul.operands import Operands, unflatten
from autotune.ops.matmul.problem import Matmul
from autotune.ops.operation import Call


def assemble(problem: Matmul, calls: Sequence[Call]) -> Call:
    """The whole problem, from one call for each of its `parts`."""
    folded = problem.parts[0].epilogue.bias

    def call(*arrays: mx.array) -> list[mx.array]:
        operands = unflatten(problem, arrays)
        bare = tuple(weight._replace(bias=None) for weight in operands.weights)
        inner, outer = (operands.weights, bare) if folded else (bare, operands.weights)
        x = expression.left(problem, operands) if problem.norm else operands.x
        products = [
            part(*Operands(x, (weight,)).arrays)[0]
            for part, weight in zip(calls, inner, strict=True)
        ]
        return expression.finish(problem, products, operands._replace(weights=outer))

    return call
