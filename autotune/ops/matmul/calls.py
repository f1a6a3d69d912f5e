"""Reads a call's arrays as a `Matmul`, or says why no kernel may be given them."""

from math import prod
from typing import Any

import mlx.core as mx

from autotune.backends.backend import Shape
from autotune.errors import AutotuneError
from autotune.ops.formats import DTYPE_NAMES, DTYPES, Quantization
from autotune.ops.matmul.operands import Operands, Weight, output_shapes, weight_shapes
from autotune.ops.matmul.problem import Epilogue, Matmul

NOT_ARRAYS = "an operand is not an MLX array"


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
    for weight, width in zip(operands.weights, widths, strict=True):
        _check_weight(problem, weight, width, batch)
    if operands.residual is not None:
        _check("the addend", operands.residual, output_shapes(problem, x)[0], x.dtype)
    if operands.x_low is not None:
        _check("the low part", operands.x_low, tuple(x.shape), x.dtype)
    _check("the norm's weight", operands.norm, (k,) if eps else None, x.dtype)
    return problem


def matches(problem: Matmul, operands: Operands) -> bool:
    attributes = problem.layout, problem.quantization, problem.epilogue.activation, problem.norm
    try:
        return read(operands, *attributes).compiled == problem.compiled
    except AutotuneError:
        return False


def addmm_operands(c: Any, a: Any, b: Any) -> Operands:
    """A vector addend is a bias, and any other a residual."""
    if not isinstance(c, mx.array):
        raise AutotuneError("the addend is not an MLX array")
    return Operands(a, (Weight(b, bias=c),)) if c.ndim == 1 else Operands(a, (Weight(b),), c)


def _rows_and_depth(shape: Shape, batch: Shape, layout: str) -> tuple[int, int]:
    if batch and prod(batch) == 1:
        raise AutotuneError("the right operand is one matrix with extra axes of length 1")
    # Leading axes of length 1 on the left alone, as in (1, H, M, K) by (H, N, K), change nothing.
    if batch and shape[:-2] != (1,) * (len(shape) - 2 - len(batch)) + batch:
        raise AutotuneError("the operands are stacks of matrices that do not pair up one to one")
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


def _check_weight(problem: Matmul, weight: Weight, width: int, batch: Shape) -> None:
    dtype, packing = DTYPES[problem.dtype], problem.quantization
    values, scales = ((*batch, *shape) for shape in weight_shapes(problem, width))
    affine = packing is not None and packing.affine
    _check("the right operand", weight.values, values, mx.uint32 if packing else dtype)
    _check("scales", weight.scales, scales if packing else None, dtype if affine else mx.uint8)
    _check("biases", weight.biases, scales if affine else None, dtype)
    _check("the bias", weight.bias, (width,) if problem.epilogue.bias else None, dtype)
    _check("the low part", weight.low, values if problem.extended else None, dtype)


def _check(name: str, array: mx.array | None, shape: Shape | None, dtype: mx.Dtype) -> None:
    if array is None or shape is None:
        if array is not None or shape is not None:
            raise AutotuneError(
                f"{name} should be {'given' if shape else 'left out'} for this format"
            )
    elif tuple(array.shape) != shape:
        # Calls are counted by reason, so this names no size that varies from call to call.
        raise AutotuneError(f"the shape of {name} does not match the product's, or is broadcast")
    elif array.dtype != dtype:
        raise AutotuneError(
            f"the dtypes are mixed: {_named(array.dtype)} for {name}, not {_named(dtype)}"
        )


def _named(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]
