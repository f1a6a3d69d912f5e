"""Declares a post-norm's arrays, its stock call and its float64 reference."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import mlx.core as mx

from autotune.ops import accuracy
from autotune.ops.accuracy import to_float64
from autotune.ops.arrays import Array, Signature, normal
from autotune.ops.norm import float64_norm, norm_weight, stock_norm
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
    weight = norm_weight(problem, problem.width)
    return Operands(Array(rows, problem.dtype, normal(3.0)), weight, Array(rows, problem.dtype))


def _stock_call(problem: PostNorm) -> Call:
    return lambda x, weight, residual: [residual + stock_norm(problem, x, weight)]


def _extremes(problem: PostNorm, operands: Operands) -> Iterator[tuple[str, Operands]]:
    yield "squares beyond float16's range", operands._replace(x=operands.x * 2000)
    yield "rows that the epsilon outweighs", operands._replace(x=operands.x * problem.norm**0.5 / 6)


def _verify(problem: PostNorm, operands: Operands, found: Sequence[mx.array]) -> float:
    accuracy.check_shapes(found, [operands.x.shape], operands.x.dtype)
    normed = float64_norm(problem, to_float64(operands.x), operands.weight)
    wanted = to_float64(operands.residual) + normed
    return accuracy.check_values(to_float64(found[0]), wanted, accuracy.LIMITS[problem.dtype])


OPERATION = Operation(
    PostNorm,
    Signature(_declare),
    _stock_call,
    _verify,
    (
        PostNorm(2, 2560, 1e-6),
        PostNorm(3, 1031, 1e-5, "float16"),
        PostNorm(5, 7, 0.25, "float32"),
        PostNorm(2, 300, 1e-6, unit_offset=True),
    ),
    hard_cases=_extremes,
)
