"""Declares a rotation's arrays, its stock call and its float64 reference."""

from collections.abc import Iterator, Sequence
from math import gcd
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from autotune import stock
from autotune.backends.backend import Shape
from autotune.ops import accuracy
from autotune.ops.accuracy import Matrix, to_float64
from autotune.ops.arrays import Array, Free, Random, Signature, flatten, normal, on_device
from autotune.ops.norm import float64_norm, norm_weight, stock_norm
from autotune.ops.operation import Call, Operation
from autotune.ops.rope.problem import Rope

FAR_POSITION = 20_000


class Operands(NamedTuple):
    """`queries` and `keys` are (B, L, heads * head size). Each output is (B, heads, L, head size).

    Attributes:
        offsets: The int32 position of the first token, for all sequences or for each.
        freqs: In float32, what each pair divides its position by to get its angle.
    """

    queries: mx.array
    keys: mx.array
    offsets: mx.array
    freqs: mx.array
    query_norm: mx.array | None = None
    key_norm: mx.array | None = None

    @property
    def arrays(self) -> list[mx.array]:
        return flatten(self)

    @property
    def sides(self) -> tuple[tuple[mx.array, mx.array | None], ...]:
        """Each projection, with the weight of its norm."""
        return (self.queries, self.query_norm), (self.keys, self.key_norm)


def output_shapes(problem: Rope, operands: Operands) -> list[Shape]:
    batch, length, _ = operands.queries.shape
    return [
        (batch, heads, length, problem.head_size) for heads in (problem.heads, problem.kv_heads)
    ]


def frequencies(base: float, dims: int) -> mx.array:
    """Give the `freqs` that equal a `base`."""
    return mx.array((base ** (np.arange(0, dims, 2) / dims)).astype(np.float32))


def rotation_arrays(problem: Rope, batch: str | Free) -> tuple[Array | None, ...]:
    """Declare `offsets`, `freqs`, `query_norm` and `key_norm`."""

    def offsets(random: Random) -> mx.array:
        return on_device(np.random.default_rng(random.seed).integers(0, 32, random.shape, np.int32))

    dims, weight = problem.dims, norm_weight(problem, problem.head_size)
    freqs = Array((dims // 2,), "float32", lambda _: on_device(frequencies(1e4, dims)))
    return Array((batch,), "int32", offsets, also=()), freqs, weight, weight


def _declare(problem: Rope) -> Operands:
    length = gcd(problem.tokens // 2 or 1, problem.tokens, 4)
    steps = Free("batch", problem.tokens // length), Free("length", length)
    draw = normal(3.0 if problem.norm else 1.0)
    queries, keys = (
        Array((*steps, heads * problem.head_size), problem.dtype, draw)
        for heads in (problem.heads, problem.kv_heads)
    )
    return Operands._make([queries, keys, *rotation_arrays(problem, steps[0])])


def stock_rotation(
    problem: Rope, x: mx.array, norm: mx.array, offsets: mx.array, freqs: mx.array, gain: float = 1
) -> mx.array:
    """Norm and rotate one projection as mlx-lm does, giving heads before tokens."""
    x = x.reshape(*x.shape[:2], -1, problem.head_size)
    x = stock_norm(problem, x, norm).transpose(0, 2, 1, 3)
    x = x if gain == 1 else x.at[..., : problem.dims].multiply(gain)
    how = {"traditional": problem.traditional, "base": None, "scale": 1.0}
    return stock.rope(x, problem.dims, offset=offsets, freqs=freqs, **how)


def _stock_call(problem: Rope) -> Call:
    def call(*arrays: mx.array) -> list[mx.array]:
        given = Operands(*arrays)
        return [stock_rotation(problem, *side, given.offsets, given.freqs) for side in given.sides]

    return call


def _far_on(problem: Rope, operands: Operands) -> Iterator[tuple[str, Operands]]:
    batch = operands.queries.shape[0]
    each = mx.array(FAR_POSITION - 7 * np.arange(batch, dtype=np.int32))
    yield "a distant position for each sequence", operands._replace(offsets=each)
    yield "one distant position", operands._replace(offsets=mx.array(FAR_POSITION))


def rotated(problem: Rope, values: mx.array, norm: mx.array | None, angles: Matrix) -> Matrix:
    """Norm and rotate one projection in float64, giving heads before tokens."""
    x = to_float64(values).reshape(*values.shape[:2], -1, problem.head_size)
    x = float64_norm(problem, x, norm)
    half, dims = problem.dims // 2, problem.dims
    neighbours = slice(0, dims, 2), slice(1, dims, 2)
    first, second = neighbours if problem.traditional else (slice(half), slice(half, dims))
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles[:, :, None])
    x[..., first], x[..., second] = turned.real, turned.imag
    return x.transpose(0, 2, 1, 3)


def _verify(problem: Rope, operands: Operands, found: Sequence[mx.array]) -> float:
    accuracy.check_shapes(found, output_shapes(problem, operands), operands.queries.dtype)
    positions = to_float64(operands.offsets).reshape(-1, 1) + np.arange(operands.queries.shape[1])
    angles = positions[..., None] / to_float64(operands.freqs)
    # An angle is held in float32, here as in MLX.
    limit = accuracy.LIMITS[problem.dtype] + angles.max() * 2.0**-24
    return max(
        accuracy.check_values(to_float64(y), rotated(problem, x, norm, angles), limit)
        for y, (x, norm) in zip(found, operands.sides, strict=True)
    )


OPERATION = Operation(
    Rope,
    Signature(_declare, lambda problem, batch, length: problem.at(batch * length)),
    _stock_call,
    _verify,
    (
        Rope(4, 5, 2, 128, 128, norm=1e-6),
        Rope(3, 3, 1, 80, 20, "float16", traditional=True),
        Rope(12, 2, 2, 6, 4, "float32", norm=0.25),
        Rope(2, 3, 1, 72, 64, norm=1e-6, unit_offset=True),
    ),
    hard_cases=_far_on,
)
