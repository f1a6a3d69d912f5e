"""The arrays of a post-norm, its stock form, and its float64 reference."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from autotune import stock
from autotune.ops import accuracy
from autotune.ops.accuracy import to_float64
from autotune.ops.formats import DTYPES
from autotune.ops.operation import Call, Operation
from autotune.ops.post_norm.problem import PostNorm


class Operands(NamedTuple):
    """`x` and `residual` are (..., width), as the output is."""

    x: mx.array
    weight: mx.array
    residual: mx.array

    @property
    def arrays(self) -> list[mx.array]:
        return list(self)


def _unflatten(problem: PostNorm, arrays: Sequence[mx.array]) -> Operands:
    return Operands(*arrays)


def matches(problem: PostNorm, operands: Operands) -> bool:
    (x, weight, residual), (low, high) = operands, problem.size_range
    shaped = x.shape[-1:] == weight.shape == (problem.width,) and x.shape == residual.shape
    typed = all(array.dtype == DTYPES[problem.dtype] for array in operands)
    return shaped and typed and low <= x.size // problem.width <= high


def _stock_call(problem: PostNorm) -> Call:
    return lambda x, weight, residual: [residual + stock.rms_norm(x, weight, problem.norm)]


def _inputs(problem: PostNorm, seed: int, like: Operands | None) -> Operands:
    rows = problem.tokens, problem.width
    drawn = zip((rows, rows[1:], rows), mx.random.split(mx.random.key(seed), 3), strict=True)
    x, weight, residual = (mx.random.normal(shape, key=key) for shape, key in drawn)
    return Operands(*(a.astype(DTYPES[problem.dtype]) for a in (3 * x, 1 + weight / 4, residual)))


def _extremes(problem: PostNorm, operands: Operands) -> Iterator[tuple[str, Operands]]:
    yield "squares beyond float16's range", operands._replace(x=operands.x * 2000)
    yield "rows that the epsilon outweighs", operands._replace(x=operands.x * problem.norm**0.5 / 6)


def _verify(problem: PostNorm, operands: Operands, found: Sequence[mx.array]) -> float:
    accuracy.check_shapes(found, [operands.x.shape], operands.x.dtype)
    x, weight, residual = map(to_float64, operands)
    wanted = residual + weight * x / np.sqrt(np.mean(x**2, -1, keepdims=True) + problem.norm)
    return accuracy.check_values(to_float64(found[0]), wanted, accuracy.LIMITS[problem.dtype])


OPERATION = Operation(
    "post_norm",
    frozenset({"post_norm"}),
    PostNorm.from_record,
    _unflatten,
    matches,
    _stock_call,
    _inputs,
    _verify,
    (PostNorm(2, 2560, 1e-6), PostNorm(3, 1031, 1e-5, "float16"), PostNorm(5, 7, 0.25, "float32")),
    hard_cases=_extremes,
)
