"""The arrays of an expert product: their order in a flat call, and random instances."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from autotune.backends.backend import Shape
from autotune.ops.experts import routing
from autotune.ops.experts.problem import ExpertProduct
from autotune.ops.formats import DTYPES
from autotune.ops.matmul import operands as matmul
from autotune.ops.matmul.operands import Weight


class Operands(NamedTuple):
    """Every array of one call.

    `x` is (..., 1, K). Its leading dimensions are those of `indices`, or end in ones where
    several choices share a row. Each weight is a stack of NxK matrices, whose `bias` is
    (experts, N). `scores` is (..., top-k, 1), and `residual` is shaped as the output.
    """

    x: mx.array
    weights: tuple[Weight, ...]
    indices: mx.array
    scores: mx.array | None = None
    residual: mx.array | None = None

    @property
    def arrays(self) -> list[mx.array]:
        """The arrays that are present, in the order of a flat call."""
        parts = (part for weight in self.weights for part in weight)
        given = (self.x, *parts, self.residual, self.indices, self.scores)
        return [array for array in given if array is not None]

    @property
    def fanout(self) -> int:
        """How many adjacent choices share each row of x."""
        return self.indices.size * self.x.shape[-1] // self.x.size


def unflatten(problem: ExpertProduct, arrays: Sequence[mx.array]) -> Operands:
    """The inverse of `Operands.arrays`."""
    last = len(arrays) - (2 if problem.combine else 1)
    first = matmul.unflatten(problem.product(1), arrays[:last])
    scores = arrays[-1] if problem.combine else None
    return Operands(first.x, first.weights, arrays[last], scores, first.residual)


def output_shape(problem: ExpertProduct, operands: Operands) -> Shape:
    """The indices' shape, with as many dimensions as broadcasting gives it, then one row."""
    indices = operands.indices
    leading = (1,) * (operands.x.ndim - 2 - indices.ndim) + tuple(indices.shape)
    return (*leading[:-1], problem.n) if problem.combine else (*leading, 1, problem.n)


def random_operands(problem: ExpertProduct, seed: int, like: Operands | None = None) -> Operands:
    """Operands whose outputs have about unit variance. `like` lends its weights."""
    keys, dtype = mx.random.split(mx.random.key(seed), 3), DTYPES[problem.dtype]
    leading = (problem.m, problem.combine) if problem.combine else (problem.m,)
    chosen = routing.draw(problem.choices, problem.experts, seed)
    indices = _on_device(mx.array(np.sort(chosen) if problem.sorted else chosen), leading)
    x = mx.random.normal((*leading, 1, problem.k), key=keys[0]).astype(dtype)
    scores = residual = None
    if problem.combine:
        shares = mx.random.uniform(0.2, 1.6, (problem.choices,), key=keys[1])
        shares = (shares * problem.combine**-0.5).astype(DTYPES[problem.score_dtype])
        scores = _on_device(shares, (*leading, 1))
    if problem.residual:
        residual = mx.random.normal((problem.m, problem.n), key=keys[2]).astype(dtype)
    return Operands(x, like.weights if like else _stacks(problem, seed), indices, scores, residual)


def _on_device(values: mx.array, shape: Shape) -> mx.array:
    """On CUDA, MLX leaves an array from NumPy, or one of up to 8 bytes, in the host's memory."""
    return mx.concatenate([values] * 5)[: values.size].reshape(shape)


def _stacks(problem: ExpertProduct, seed: int) -> tuple[Weight, ...]:
    """Each expert is another window on one tall matrix: a whole stack in float32 may not fit."""
    n, k, more = problem.n, problem.k, problem.experts
    tall = replace(problem, n=n + more) if problem.transpose else replace(problem, k=k + more)

    def windows(part: mx.array) -> mx.array:
        pitch = part.size // part.shape[0]
        shape = (problem.experts, part.shape[0] - more, *part.shape[1:])
        return mx.contiguous(mx.as_strided(part, shape, (pitch, pitch, 1)[: len(shape)]))

    return tuple(
        Weight(windows(values), *(None if part is None else windows(part) for part in others))
        for values, *others in matmul.random_operands(tall.product(1), seed).weights
    )
