"""Declares the arrays of an expert product, and draws its routings and stacks of weights."""

from functools import partial
from math import prod
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from autotune.backends.backend import Shape
from autotune.errors import AutotuneError
from autotune.ops.arrays import (
    Array,
    Free,
    Joint,
    Random,
    Signature,
    flatten,
    normal,
    on_device,
    reused,
)
from autotune.ops.experts import routing
from autotune.ops.experts.problem import ExpertProduct
from autotune.ops.matmul import operands as matmul
from autotune.ops.matmul.operands import Weight, declare_weight, draw_weight


class Operands(NamedTuple):
    """Every array of one call.

    `x` is (..., 1, K). Its leading dimensions are those of `indices`, or end in ones where
    several choices share a row. Each weight is a stack of NxK matrices, whose `bias` is
    (experts, N). `scores` is (..., top-k, 1), and `residual` is shaped as the output.

    The weights of shared experts follow the stacks. Before a weighted sum they multiply
    `shared_x`, which like `shared_gate` has a row for each token.
    """

    x: mx.array
    weights: tuple[Weight, ...]
    indices: mx.array
    scores: mx.array | None = None
    residual: mx.array | None = None
    shared_x: mx.array | None = None
    shared_gate: mx.array | None = None

    @property
    def arrays(self) -> list[mx.array]:
        return flatten((self.x, self.weights, self.residual, self.routing))

    @property
    def routing(self) -> tuple[mx.array | None, ...]:
        """The small arrays that end the call, which earlier launches may have left in pieces."""
        return self.indices, self.scores, self.shared_x, self.shared_gate

    @property
    def fanout(self) -> int:
        """How many adjacent choices share each row of x."""
        return self.indices.size * self.x.shape[-1] // self.x.size


def output_shape(problem: ExpertProduct, operands: Operands) -> Shape:
    """Give the indices' shape, with as many dimensions as broadcasting gives it, and one row."""
    indices = operands.indices
    leading = (1,) * (operands.x.ndim - 2 - indices.ndim) + tuple(indices.shape)
    return (*leading[:-1], problem.n) if problem.combine else (*leading, 1, problem.n)


def output_shapes(problem: ExpertProduct, operands: Operands) -> list[Shape]:
    """List the shape of the routed experts' output, and of any that the shared ones have."""
    shared = (*operands.indices.shape[:-1], problem.shared * problem.n)
    return [output_shape(problem, operands), *[shared] * bool(problem.fanout)]


def of_shared(problem: ExpertProduct, operands: Operands) -> matmul.Operands:
    """Give the operands of the problem's `shared_product`."""
    rows = operands.x if operands.shared_x is None else operands.shared_x
    x = rows.reshape(*operands.indices.shape[:-1], -1)
    return matmul.Operands(x, operands.weights[problem.stacks :])


def _declare(problem: ExpertProduct) -> Operands:
    """Declare the arrays, drawn so that the outputs have about unit variance."""
    top_k, dtype = _top_k(problem), problem.dtype
    stack = declare_weight(problem.product(1), problem.n, problem.experts)
    stack = stack._replace(bias=stack.bias and Array((problem.experts, problem.n), dtype))

    def indices(random: Random) -> mx.array:
        chosen = routing.draw(problem.choices, problem.experts, random.seed)
        return on_device((np.sort(chosen) if problem.sorted else chosen).reshape(random.shape))

    def scores(random: Random) -> mx.array:
        shares = mx.random.uniform(0.2, 1.6, random.shape, key=random.key) * problem.combine**-0.5
        return on_device(shares.astype(random.dtype))

    tokens, rows = Free("tokens", (problem.m,)), (problem.m, *((1,) if problem.fanout else top_k))
    stacks = (Joint(stack, reused(partial(_draw_stack, problem))),) * problem.stacks
    shared = matmul.declare(problem.shared_product).weights if problem.shared else ()
    added = problem.shared and problem.combine
    return Operands(
        Array((Free("rows", rows), 1, problem.k), dtype),
        (*stacks, *shared),  # type: ignore[arg-type]
        Array((tokens, *top_k), ("uint32", "int32"), indices),
        Array((tokens, *top_k, 1), problem.score_dtype, scores) if problem.combine else None,
        Array((tokens, problem.n), dtype) if problem.residual else None,
        Array((tokens, problem.shared * problem.k), dtype) if added else None,
        Array((tokens, 1), dtype, _gates) if problem.shared_gate else None,
    )


def _gates(random: Random) -> mx.array:
    return on_device(normal()(random))


def _top_k(problem: ExpertProduct) -> Shape:
    """Give the indices' last axis, if M counts the tokens before it."""
    return tuple(filter(None, (problem.combine, problem.fanout)))


def _problem_of(problem: ExpertProduct, rows: Shape, tokens: Shape) -> ExpertProduct:
    """Check that x's leading axes are those of the indices, but for last ones of length 1."""
    if problem.fanout and rows != (*tokens, 1):
        raise AutotuneError("shared experts need one row for each token")
    choices = (*tokens, *_top_k(problem))
    rank = max(len(rows), len(choices))
    own, wanted = ((1,) * (rank - len(shape)) + shape for shape in (rows, choices))
    same = next((axis for axis in range(rank) if own[axis] != wanted[axis]), rank)
    if prod(own[same:]) != 1:
        raise AutotuneError("the rows and the indices broadcast along other axes than the last")
    if (problem.combine and rows != choices) or (problem.sorted and prod(rows) != prod(choices)):
        raise AutotuneError("sorted indices and a weighted sum need one row for each choice")
    return problem.at(prod(tokens))


SIGNATURE = Signature(_declare, _problem_of)
unflatten, random_operands = SIGNATURE.unflatten, SIGNATURE.random


def _draw_stack(problem: ExpertProduct, random: Random) -> Weight:
    """Draw each expert as another window on one tall matrix: a stack in float32 may not fit."""
    more, rows, columns = random.shape
    width = problem.n + more * problem.transpose
    tall = draw_weight(problem.product(1), width, random._replace(shape=(rows + more, columns)))

    def windows(part: mx.array) -> mx.array:
        pitch = part.size // part.shape[0]
        shape = (more, rows, *part.shape[1:])
        return mx.contiguous(mx.as_strided(part, shape, (pitch, pitch, 1)[: len(shape)]))

    return Weight._make(None if part is None else windows(part) for part in tall)
