"""The arrays of a problem: their shapes, their order in a flat call, and random instances."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import mlx.core as mx

from autotune.backends.backend import Shape
from autotune.ops.formats import DTYPES
from autotune.ops.matmul.problem import DRAWN_ELEMENTS, Matmul
from autotune.ops.problem import cdiv


class Weight(NamedTuple):
    """A right-hand operand as stored: NxK for a layout that ends in "t", else KxN.

    `scales` and `biases` belong to the quantized format, `bias` to the epilogue, and `low` to
    extended precision.
    """

    values: mx.array
    scales: mx.array | None = None
    biases: mx.array | None = None
    bias: mx.array | None = None
    low: mx.array | None = None


class Operands(NamedTuple):
    """Every array of one call.

    `x` is (..., M, K), or KxM for a layout that starts with "t". With a batch, `x` and the
    weight have the same leading dimensions. Without one, those of `x` fold into M. `norm` is
    the weight of an RMSNorm, of length K.
    """

    x: mx.array
    weights: tuple[Weight, ...]
    residual: mx.array | None = None
    x_low: mx.array | None = None
    norm: mx.array | None = None

    @property
    def arrays(self) -> list[mx.array]:
        """The arrays that are present, in the order of a flat call."""
        parts = (part for weight in self.weights for part in weight)
        return [a for a in (self.x, *parts, self.residual, self.x_low, self.norm) if a is not None]


def unflatten(problem: Matmul, arrays: Sequence[mx.array]) -> Operands:
    """The inverse of `Operands.arrays`."""
    rest = iter(arrays)
    packing = problem.quantization

    def take(present: object) -> mx.array | None:
        return next(rest) if present else None

    x = next(rest)
    present = (packing, packing and packing.affine, problem.epilogue.bias, problem.extended)
    weights = tuple(Weight(next(rest), *map(take, present)) for _ in problem.widths)
    last = (problem.epilogue.residual, problem.extended, problem.norm)
    return Operands(x, weights, *map(take, last))


def row_shape(problem: Matmul, x: mx.array) -> Shape:
    """The dimensions of an output before its last."""
    shape = tuple(x.shape)
    return (*shape[:-2], shape[-1]) if problem.layout[0] == "t" else shape[:-1]


def row_count(problem: Matmul, x: mx.array) -> int:
    """M of this call, which may be any in the problem's range."""
    return prod(row_shape(problem, x)) // problem.batch


def output_shapes(problem: Matmul, x: mx.array) -> list[Shape]:
    return [(*row_shape(problem, x), width) for width in problem.output_widths]


def weight_shapes(problem: Matmul, width: int) -> tuple[Shape, Shape]:
    """The last two dimensions of a weight's values, and of its scales if it has any."""
    rows, columns = (width, problem.k) if problem.layout[1] == "t" else (problem.k, width)
    if packing := problem.quantization:
        return (rows, columns * packing.bits // 32), (rows, columns // packing.group_size)
    return (rows, columns), ()


def random_operands(problem: Matmul, seed: int, like: Operands | None = None) -> Operands:
    """Lazy operands whose product has about unit variance. `like` lends its weights."""
    input_key, *weight_keys = mx.random.split(mx.random.key(seed), 1 + len(problem.widths))
    weights = (
        like.weights
        if like
        else tuple(
            _random_weight(problem, width, key)
            for width, key in zip(problem.widths, weight_keys, strict=True)
        )
    )
    x_key, residual_key = mx.random.split(input_key)
    x = _normal(problem, _stored(problem, 0, problem.m, problem.k), x_key)
    residual = None
    if problem.epilogue.residual:
        residual = _normal(problem, output_shapes(problem, x)[0], residual_key)
    norm = None
    if problem.norm:
        # Rows of unit size would hide a norm that was left out, or taken from another row.
        x = x * mx.random.uniform(0.1, 4, (problem.m, 1), key=input_key).astype(x.dtype)
        norm = 1 + _normal(problem, (problem.k,), weight_keys[0], 0.25)
    return Operands(x, weights, residual, _low_part(problem, x, residual_key), norm)


def _stored(problem: Matmul, side: int, rows: int, columns: int) -> Shape:
    matrix = (columns, rows) if problem.layout[side] == "t" else (rows, columns)
    return (problem.batch, *matrix) if problem.batch > 1 else matrix


def _normal(problem: Matmul, shape: Shape, key: mx.array, scale: float = 1.0) -> mx.array:
    return mx.random.normal(shape, scale=scale, key=key).astype(DTYPES[problem.dtype])


def _low_part(problem: Matmul, high: mx.array, key: mx.array) -> mx.array | None:
    if not problem.extended:
        return None
    return high * mx.random.uniform(-(2.0**-25), 2.0**-25, high.shape, key=key)


def _random_weight(problem: Matmul, width: int, key: mx.array) -> Weight:
    values_key, other_key = mx.random.split(key)
    *rows, columns = shape = _stored(problem, 1, problem.k, width)
    bias = _normal(problem, (width,), other_key) if problem.epilogue.bias else None
    drawn = cdiv(DRAWN_ELEMENTS, columns)
    if prod(rows) <= drawn:
        return _random_matrix(problem, shape, values_key, other_key)._replace(bias=bias)
    # Drawn whole, in float32, it would take twenty times the memory of its 4-bit form. Its rows
    # are picked at random from a piece, so that a kernel that reads the wrong row still shows.
    piece = _random_matrix(problem, (drawn, columns), values_key, other_key)
    picks = mx.random.randint(0, drawn, rows, key=key)
    values, *others = (None if part is None else mx.take(part, picks, axis=0) for part in piece)
    assert values is not None
    return Weight(values, *others)._replace(bias=bias)


def _random_matrix(problem: Matmul, shape: Shape, key: mx.array, low_key: mx.array) -> Weight:
    values = _normal(problem, shape, key, problem.k**-0.5)
    if problem.quantization is None:
        return Weight(values, low=_low_part(problem, values, low_key))
    # On the CPU, mx.quantize fails on nvfp4 unless it has an even number of groups.
    rows = shape[-2]
    if problem.quantization.mode == "nvfp4":
        values = mx.pad(values, [(0, 0)] * (len(shape) - 2) + [(0, rows % 2), (0, 0)])
    parts = mx.quantize(values, **problem.quantization.keywords)
    packed, scales, *biases = (mx.contiguous(part[..., :rows, :]) for part in parts)
    return Weight(packed, scales, biases[0] if biases else None)
