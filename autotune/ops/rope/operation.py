"""The arrays of a rotation, its stock form, and its float64 reference."""

from collections.abc import Iterator, Sequence
from math import gcd
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from autotune import stock
from autotune.backends.backend import Shape
from autotune.ops import accuracy
from autotune.ops.accuracy import Matrix, to_float64
from autotune.ops.formats import DTYPES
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
        return [array for array in self if array is not None]

    @property
    def sides(self) -> tuple[tuple[mx.array, mx.array | None], ...]:
        """Each projection, with the weight of its norm."""
        return (self.queries, self.query_norm), (self.keys, self.key_norm)


def output_shapes(problem: Rope, operands: Operands) -> list[Shape]:
    batch, length, _ = operands.queries.shape
    return [
        (batch, heads, length, problem.head_size) for heads in (problem.heads, problem.kv_heads)
    ]


def _unflatten(problem: Rope, arrays: Sequence[mx.array]) -> Operands:
    return Operands(*arrays)


def matches(problem: Rope, operands: Operands) -> bool:
    steps, dtype = tuple(operands.queries.shape[:-1]), DTYPES[problem.dtype]
    low, high = problem.size_range
    if len(steps) != 2 or not low <= steps[0] * steps[1] <= high:
        return False
    wanted: list[tuple[Shape, mx.Dtype]] = []
    wanted += [((*steps, n * problem.head_size), dtype) for n in (problem.heads, problem.kv_heads)]
    wanted += [(steps[:1] if operands.offsets.ndim else (), mx.int32)]
    wanted += [((problem.dims // 2,), mx.float32)]
    wanted += [((problem.head_size,), dtype)] * (2 if problem.norm else 0)
    return [(tuple(array.shape), array.dtype) for array in operands.arrays] == wanted


def _stock_call(problem: Rope) -> Call:
    def side(x: mx.array, norm: mx.array | None, operands: Operands) -> mx.array:
        x = x.reshape(*x.shape[:2], -1, problem.head_size)
        x = stock.rms_norm(x, norm, problem.norm) if problem.norm else x
        how = {"traditional": problem.traditional, "base": None, "scale": 1.0}
        heads_first = x.transpose(0, 2, 1, 3)
        return stock.rope(
            heads_first, problem.dims, offset=operands.offsets, freqs=operands.freqs, **how
        )

    def call(*arrays: mx.array) -> list[mx.array]:
        operands = Operands(*arrays)
        return [side(x, norm, operands) for x, norm in operands.sides]

    return call


def frequencies(base: float, dims: int) -> mx.array:
    """The `freqs` that equal a `base`."""
    return mx.array((base ** (np.arange(0, dims, 2) / dims)).astype(np.float32))


def _inputs(problem: Rope, seed: int, like: Operands | None) -> Operands:
    """An odd seed gives one offset for all sequences."""
    random, length = np.random.default_rng(seed), gcd(problem.tokens // 2 or 1, problem.tokens, 4)
    steps = (problem.tokens // length, length)

    def drawn(mean: float, spread: float, *shape: int) -> mx.array:
        key = mx.random.key(int(random.integers(2**31)))
        return mx.random.normal(shape, loc=mean, scale=spread, key=key).astype(
            DTYPES[problem.dtype]
        )

    spread = 3.0 if problem.norm else 1.0
    x = [drawn(0, spread, *steps, n * problem.head_size) for n in (problem.heads, problem.kv_heads)]
    offsets = mx.array(random.integers(0, 32, () if seed % 2 else steps[:1]).astype(np.int32))
    norms = [drawn(1, 0.25, problem.head_size) for _ in range(2 if problem.norm else 0)]
    return Operands(x[0], x[1], offsets, frequencies(1e4, problem.dims), *norms)


def _far_on(problem: Rope, operands: Operands) -> Iterator[tuple[str, Operands]]:
    batch = operands.queries.shape[0]
    each = mx.array(FAR_POSITION - 7 * np.arange(batch, dtype=np.int32))
    yield "a distant position for each sequence", operands._replace(offsets=each)
    yield "one distant position", operands._replace(offsets=mx.array(FAR_POSITION))


def rotated(problem: Rope, values: mx.array, norm: mx.array | None, angles: Matrix) -> Matrix:
    """The float64 reference for one projection."""
    x = to_float64(values).reshape(*values.shape[:2], -1, problem.head_size)
    if problem.norm:
        x = x / np.sqrt(np.mean(x**2, -1, keepdims=True) + problem.norm) * to_float64(norm)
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
    "rope",
    frozenset({"rope"}),
    Rope.from_record,
    _unflatten,
    matches,
    _stock_call,
    _inputs,
    _verify,
    (
        Rope(4, 5, 2, 128, 128, norm=1e-6),
        Rope(3, 3, 1, 80, 20, "float16", traditional=True),
        Rope(12, 2, 2, 6, 4, "float32", norm=0.25),
    ),
    hard_cases=_far_on,
)
