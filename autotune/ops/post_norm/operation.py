"""Declares a post-norm's arrays, its stock call and its float64 reference."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import mlx.core as mx

from autotune import stock
from autotune.ops import accuracy
from autotune.ops.accuracy import to_float64
from autotune.ops.arrays import Array, Signature, normal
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


def _declare(problem: PostNorm) -> Operands:
    rows = "*tokens", problem.width
    weight = Array((problem.width,), problem.dtype, normal(0.25, mean=1.0))
    return Operands(Array(rows, problem.dtype, normal(3.0)), weight, Array(rows, problem.dtype))


def _stock_call(problem: PostNorm) -> Call:
    return lambda x, weight, residual: [residual + stock.rms_norm(x, weight, problem.norm)]


def _extremes(problem: PostNorm, operands: Operands) -> Iterator[tuple[str, Operands]]:
    yield "squares beyond float16's range", operands._replace(x=operands.x * 2000)
    yield "rows that the epsilon outweighs", operands._replace(x=operands.x * problem.norm**0.5 / 6)


def _verify(problem: PostNorm, operands: Operands, found: Sequence[mx.array]) -> float:
    accuracy.check_shapes(found, [operands.x.shape], operands.x.dtype)
    normed = accuracy.rms_norm(to_float64(operands.x), operands.weight, problem.norm)
    wanted = to_float64(operands.residual) + normed
    return accuracy.check_values(to_float64(found[0]), wanted, accuracy.LIMITS[problem.dtype])


OPERATION = Operation(
    PostNorm,
    Signature(_declare),
    _stock_call,
    _verify,
    (PostNorm(2, 2560, 1e-6), PostNorm(3, 1031, 1e-5, "float16"), PostNorm(5, 7, 0.25, "float32")),
    hard_cases=_extremes,
)
matches = OPERATION.matches
