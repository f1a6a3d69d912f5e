"""Reads a call's arrays as a `Matmul`, or says why no kernel may be given them."""

from math import prod
from typing import Any

import mlx.core as mx

from autotune.backends.backend import Shape
from autotune.errors import AutotuneError
from autotune.ops.arrays import NOT_ARRAYS
from autotune.ops.formats import DTYPE_NAMES, Quantization
from autotune.ops.matmul.operands import SIGNATURE, Operands, Weight, check_stacks
from autotune.ops.matmul.problem import Epilogue, Matmul


def read(
    operands: Operands,
    layout: str,
    packing: Quantization | None = None,
    activation: str | None = None,
    eps: float | None = None,
) -> Matmul:
    """The problem that these arrays pose. Kernels trust it, so every array is checked.

    Raises:
        AutotuneError: With the reason, when the call can only be left to MLX.
    """
    given = (operands.x, *(weight.values for weight in operands.weights), *operands.arrays)
    if not all(isinstance(array, mx.array) for array in given):
        raise AutotuneError(NOT_ARRAYS)
    if any(array.size == 0 for array in given):
        raise AutotuneError("an operand is empty")
    x, first = operands.x, operands.weights[0]
    if x.dtype not in DTYPE_NAMES:
        raise AutotuneError(f"only float32, float16 and bfloat16 are tuned, not {_named(x.dtype)}")
    if x.ndim < 1 or any(weight.values.ndim < 2 for weight in operands.weights):
        raise AutotuneError("the right operand is not a matrix, or the left is a scalar")
    batch = tuple(first.values.shape[:-2])
    m, k = _rows_and_depth(tuple(x.shape), batch, layout)
    widths = tuple(_width(weight, layout, packing) for weight in operands.weights)
    problem = Matmul(
        m,
        sum(widths),
        k,
        DTYPE_NAMES[x.dtype],
        layout,
        packing,
        prod(batch),
        Epilogue(first.bias is not None, activation, operands.residual is not None),
        widths if len(widths) > 1 else (),
        "standard" if operands.x_low is None else "extended",
        eps,
    )
    SIGNATURE.check(problem, operands)
    return problem


def addmm_operands(c: Any, a: Any, b: Any) -> Operands:
    """A vector addend is a bias, and any other a residual."""
    if not isinstance(c, mx.array):
        raise AutotuneError("the addend is not an MLX array")
    return Operands(a, (Weight(b, bias=c),)) if c.ndim == 1 else Operands(a, (Weight(b),), c)


def _rows_and_depth(shape: Shape, batch: Shape, layout: str) -> tuple[int, int]:
    if batch and prod(batch) == 1:
        raise AutotuneError("the right operand is one matrix with extra axes of length 1")
    if batch:
        check_stacks(shape[:-2], batch)
    if layout[0] == "n":
        return shape[-2] if batch else prod(shape[:-1]), shape[-1]
    if not batch and len(shape) != 2:
        raise AutotuneError("the left operand is transposed, and is not a single matrix")
    return shape[-1], shape[-2]


def _width(weight: Weight, layout: str, packing: Quantization | None) -> int:
    rows, columns = weight.values.shape[-2:]
    if layout[1] == "t":
        return rows
    return columns * 32 // packing.bits if packing else columns


def _named(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]
