"""The unfused form of a fused problem: what runs when it has no winner, and what it must beat."""

from collections.abc import Sequence
from dataclasses import replace

import mlx.core as mx

from autotune import expression
from autotune.operands import Operands, unflatten
from autotune.problem import Epilogue, Problem
from autotune.runtime.guard import Call


def parts(problem: Problem) -> list[Problem]:
    """The product of each weight as MLX would launch it; nothing for a problem that is one."""
    if problem.op != "linear":
        return []
    epilogue = Epilogue(bias=problem.epilogue.bias and problem.quantization is None)
    return [replace(problem, n=width, group=(), epilogue=epilogue) for width in problem.widths]


def assemble(problem: Problem, calls: Sequence[Call]) -> Call:
    """The whole problem, from one call for each of its `parts`."""
    folded = parts(problem)[0].epilogue.bias

    def call(*arrays: mx.array) -> list[mx.array]:
        operands = unflatten(problem, arrays)
        bare = tuple(weight._replace(bias=None) for weight in operands.weights)
        inner, outer = (operands.weights, bare) if folded else (bare, operands.weights)
        products = [
            part(*Operands(operands.x, (weight,)).arrays)[0]
            for part, weight in zip(calls, inner, strict=True)
        ]
        return expression.finish(problem, products, operands._replace(weights=outer))

    return call
