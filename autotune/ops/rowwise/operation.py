"""Declares the arrays of a program over rows, and runs it in stock MLX and in float64."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from autotune import stock
from autotune.backends.backend import Shape
from autotune.backends.cuda import float_bits
from autotune.ops import accuracy
from autotune.ops.accuracy import Matrix, to_float64
from autotune.ops.arrays import Array, Random, Signature, normal, on_device
from autotune.ops.formats import DTYPES
from autotune.ops.operation import Call, Operation
from autotune.ops.rowwise.problem import NORMS, Operator, Read, Rowwise, Step

# Each elementwise operator, in MLX and in NumPy.
_FUNCTIONS: dict[int, tuple[Callable[..., Any], Callable[..., Any]]] = {
    Operator.CAST: (lambda x: x, lambda x: x),
    Operator.NEGATIVE: (mx.negative, np.negative),
    Operator.SQUARE: (mx.square, np.square),
    Operator.SIGMOID: (mx.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    Operator.TANH: (mx.tanh, np.tanh),
    Operator.ADD: (mx.add, np.add),
    Operator.SUBTRACT: (mx.subtract, np.subtract),
    Operator.MULTIPLY: (mx.multiply, np.multiply),
    Operator.DIVIDE: (mx.divide, np.divide),
    Operator.MAXIMUM: (mx.maximum, np.maximum),
    Operator.MINIMUM: (mx.minimum, np.minimum),
}
# The bits after the point, and the exponent of the least normal number.
_PRECISIONS = {"float32": (23, -126), "float16": (10, -14), "bfloat16": (7, -126)}


class Operands(NamedTuple):
    """One array for each read. Kernels take them in any shape that has as many elements."""

    inputs: tuple[mx.array, ...]

    @property
    def arrays(self) -> list[mx.array]:
        return list(self.inputs)


def row_count(problem: Rowwise, operands: Operands) -> int:
    return operands.inputs[0].size // problem.each_read[0].length


def output_shape(problem: Rowwise, operands: Operands) -> Shape:
    """Give the first array's shape with rows of the new width, which often spares a reshape."""
    shape, length = tuple(operands.inputs[0].shape), problem.each_read[0].length
    if shape and shape[-1] % length == 0:
        return *shape[:-1], shape[-1] // length * problem.width
    return row_count(problem, operands), problem.width


def _draw(random: Random) -> mx.array:
    return on_device(normal()(random))


def _declare(problem: Rowwise) -> Operands:
    def array(read: Read) -> Any:
        return Array(("*tokens",) * read.per_row + (read.length,), problem.dtype_of(read), _draw)

    return Operands(tuple(map(array, problem.each_read)))


def _columns(problem: Rowwise, read: Read, array: Any) -> Any:
    """Pick what a read takes from an array of MLX or NumPy. A stride of 0 leaves one column."""
    rows = array.reshape((-1,) * read.per_row + (read.length,))
    end = read.start + (problem.width - 1) * read.stride + 1
    return rows[..., read.start : end : read.stride or 1]


def _stock_step(problem: Rowwise, step: Step, operands: Sequence[mx.array]) -> mx.array:
    dtype = DTYPES[problem.dtype_of(step)]
    if step.operator == Operator.NUMBER:
        return mx.array(step.number, dtype)
    if step.operator in NORMS:
        x, *weight = (mx.broadcast_to(a, (*a.shape[:-1], problem.width)) for a in operands)
        return stock.rms_norm(x, weight[0] if weight else None, step.number).astype(dtype)
    made: mx.array = _FUNCTIONS[step.operator][0](*operands)
    return made.astype(dtype)


def _stock_call(problem: Rowwise) -> Call:
    reads, steps = problem.each_read, problem.each_step

    def call(*arrays: mx.array) -> list[mx.array]:
        values = [_columns(problem, *pair) for pair in zip(reads, arrays, strict=True)]
        for step in steps:
            values.append(_stock_step(problem, step, [values[at] for at in step.operands]))
        operands = Operands(arrays)
        rows = mx.broadcast_to(values[-1], (row_count(problem, operands), problem.width))
        # The next launch would have MLX copy a view.
        return [(rows if steps else mx.contiguous(rows)).reshape(output_shape(problem, operands))]

    return call


def _rounded(values: Matrix, dtype: str) -> Matrix:
    """Round to the nearest number of a dtype. This is NumPy alone, so no device compiles for it."""
    bits, least = _PRECISIONS[dtype]
    unit = np.exp2(np.maximum(np.frexp(values)[1] - 1.0, least) - bits)
    near: Matrix = np.rint(values / unit) * unit
    return np.where(abs(near) > mx.finfo(DTYPES[dtype]).max, near * np.inf, near)


def _float64_step(problem: Rowwise, step: Step, operands: Sequence[Matrix]) -> Matrix:
    dtype = problem.dtype_of(step)
    if step.operator == Operator.NUMBER:
        return _rounded(np.array([step.number]), dtype)
    if step.operator in NORMS:
        x, *weight = operands
        unit = _rounded(x / np.sqrt(np.mean(x**2, -1, keepdims=True) + step.number), dtype)
        return _rounded(unit * weight[0], dtype) if weight else unit
    return _rounded(_FUNCTIONS[step.operator][1](*operands), dtype)


def _verify(problem: Rowwise, operands: Operands, found: Sequence[mx.array]) -> float:
    """Compare with float64, which is rounded after each step as stock's values are."""
    dtype, steps = DTYPES[problem.dtype_of(problem.result)], problem.each_step
    accuracy.check_shapes(found, [output_shape(problem, operands)], dtype)
    pairs = zip(problem.each_read, operands.inputs, strict=True)
    values = [_columns(problem, read, to_float64(array)) for read, array in pairs]
    with np.errstate(all="ignore"):
        for step in steps:
            values.append(_float64_step(problem, step, [values[at] for at in step.operands]))
    given = to_float64(found[0]).reshape(-1, problem.width)
    wanted = np.broadcast_to(values[-1], given.shape)
    # Where the program overflows, so must the kernel.
    both_overflow = ~(np.isfinite(wanted) | np.isfinite(given))
    given, wanted = (np.where(both_overflow, 0, each) for each in (given, wanted))
    limit = max(accuracy.LIMITS[problem.dtype_of(each)] for each in (*steps, problem.result))
    # The limits are meant for values of unit size.
    size = accuracy.rms(wanted) or 1.0
    with np.errstate(invalid="ignore"):
        return accuracy.check_values(given / size, wanted / size, limit)


def _extremes(problem: Rowwise, operands: Operands) -> Iterator[tuple[str, Operands]]:
    def scaled(factor: float) -> Operands:
        pairs = zip(problem.each_read, operands.inputs, strict=True)
        return Operands(tuple(array * factor if read.per_row else array for read, array in pairs))

    yield "large values", scaled(300.0)
    for epsilon in {step.number for step in problem.each_step if step.operator in NORMS}:
        yield "rows that the epsilon outweighs", scaled(epsilon**0.5 / 2)


def _row(width: int, wide: int = 0) -> Read:
    return Read(wide, 1, width, 0, 1)


def _number(value: float, wide: int = 0) -> Step:
    return Step(Operator.NUMBER, wide, bits=float_bits(value))


_EPSILON = float_bits(1e-6)
_EXAMPLES = (
    # Attention's output, times the sigmoid of the second half of each head of its queries.
    Rowwise.of(
        *(6, 40, "bfloat16"),
        [_row(40), Read(0, 1, 80, 40, 1)],
        [Step(Operator.SIGMOID, 0, 1), Step(Operator.MULTIPLY, 0, 0, 2)],
    ),
    # Two norms and a residual, times a layer's scalar.
    Rowwise.of(
        *(2, 141, "float16"),
        [_row(141), Read(0, 0, 141, 0, 1), _row(141), Read(0, 0, 1, 0, 0)],
        [
            Step(Operator.NORM, 0, 0, bits=_EPSILON),
            Step(Operator.WEIGHTED_NORM, 0, 4, 1, _EPSILON),
            Step(Operator.ADD, 0, 2, 5),
            Step(Operator.MULTIPLY, 0, 6, 3),
        ],
    ),
    # A soft cap, taken in float32.
    Rowwise.of(
        *(1, 37, "bfloat16"),
        [_row(37)],
        [
            Step(Operator.CAST, 1, 0),
            _number(1.5, wide=1),
            Step(Operator.DIVIDE, 1, 1, 2),
            Step(Operator.TANH, 1, 3),
            Step(Operator.MULTIPLY, 1, 4, 2),
        ],
    ),
    # The other operators, with every third element and one number for each row.
    Rowwise.of(
        *(3, 5, "float32"),
        [Read(0, 1, 16, 2, 3), Read(0, 1, 1, 0, 0)],
        [
            _number(0.0),
            Step(Operator.MAXIMUM, 0, 0, 2),
            Step(Operator.SQUARE, 0, 3),
            Step(Operator.NEGATIVE, 0, 1),
            Step(Operator.MINIMUM, 0, 5, 0),
            Step(Operator.SUBTRACT, 0, 4, 6),
        ],
    ),
    Rowwise.of(4, 24, "float16", [Read(0, 1, 48, 0, 1)]),
)

OPERATION = Operation(Rowwise, Signature(_declare), _stock_call, _verify, _EXAMPLES, _extremes)
