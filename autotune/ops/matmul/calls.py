"""Declares MLX's products, and reads their calls as a `Matmul` or says why they are none."""

from collections.abc import Hashable
from dataclasses import replace
from math import prod
from typing import Any

import mlx.core as mx

from autotune.backends.backend import Shape
from autotune.errors import AutotuneError
from autotune.ops.formats import DTYPE_NAMES, Quantization, promoted
from autotune.ops.matmul.operands import SIGNATURE, Operands, Weight, check_stacks
from autotune.ops.matmul.problem import Epilogue, Matmul
from autotune.ops.matmul.regions import LARGEST_EXACT_M
from autotune.ops.operation import Bound, Function, ProblemCall, unknown_layout

# The settings of `read_dense` for a call that scales nothing, and states nothing of its layout.
_PLAIN = (True, False, False, None)


def read(
    operands: Operands,
    layout: str,
    packing: Quantization | None = None,
    activation: str | None = None,
    eps: float | None = None,
    unit_offset: bool = False,
) -> Matmul:
    """Find the problem of these arrays. Kernels trust it, so every array is checked.

    Raises:
        AutotuneError: With the reason, when the call can only be left to MLX.
    """
    given = (operands.x, *(weight.values for weight in operands.weights), *operands.arrays)
    if not all(isinstance(array, mx.array) for array in given):
        raise AutotuneError("an operand is not an MLX array")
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
        unit_offset,
    )
    SIGNATURE.check(problem, operands)
    return problem


def bind_matmul(a: Any, b: Any, /) -> Bound:
    size, shape = a.size, b.shape
    if size > LARGEST_EXACT_M * shape[-2]:
        size = size_range(a, b)
    return (a, b, None), (_PLAIN, size, shape, a.dtype, b.itemsize)


def bind_addmm(c: Any, a: Any, b: Any, /, alpha: Any = 1.0, beta: Any = 1.0) -> Bound:
    _, (_, *sizes) = bind_matmul(a, b)
    return (a, b, c), ((is_unit(alpha, beta), *_PLAIN[1:]), c.ndim, *sizes)


def bind_quantized(
    x: Any,
    w: Any,
    /,
    scales: Any,
    biases: Any = None,
    transpose: Any = True,
    group_size: Any = None,
    bits: Any = None,
    mode: Any = "affine",
) -> Bound:
    size, shape = x.size, w.shape
    # At 4 bits, a word holds 8 of a row's K values.
    if size > LARGEST_EXACT_M * 8 * shape[-1]:
        size = size_range(x, w)
    settings = (transpose, group_size, bits, mode)
    return (x, w, scales, biases), (settings, size, shape, x.dtype, scales.itemsize)


def size_range(x: Any, w: Any) -> Hashable:
    """Stand for a large `x.size` in a key, so that a new M in a known range is no new key."""
    shape = x.shape
    m = shape[-2] if w.ndim > 2 else x.size // shape[-1]
    return -(m - 1).bit_length() if m > LARGEST_EXACT_M else m, shape[-1]


def is_unit(alpha: Any, beta: Any) -> bool:
    return type(alpha) in (int, float) and type(beta) in (int, float) and alpha == beta == 1


def read_dense(
    a: Any, b: Any, c: Any, unit: bool, transpose_a: bool, transpose_b: bool, view: bool
) -> ProblemCall:
    """Read `a @ b + c`. `view` says whether b, after any `transpose_b`, is a transposed view."""
    if not unit:
        raise AutotuneError("addmm is given an alpha or beta other than 1")
    if view != bool(transpose_b) and isinstance(b, mx.array) and b.ndim > 1:
        # Transposing a transposed view gives the stored matrix back, with no copy.
        b = mx.swapaxes(b, -1, -2)
    a, b, c = promoted((a, b, c))
    # A vector addend is a bias, and any other a residual.
    bias, residual = (c, None) if getattr(c, "ndim", None) == 1 else (None, c)
    operands = Operands(a, (Weight(b, bias=bias),), residual)
    return read(operands, "nt"[bool(transpose_a)] + "nt"[view]), operands.arrays


def read_quantized(
    x: Any, w: Any, scales: Any, biases: Any, transpose: Any, group_size: Any, bits: Any, mode: Any
) -> ProblemCall:
    if not isinstance(transpose, bool):
        raise AutotuneError("transpose is not a bool")
    packing = Quantization.of(bits, group_size, mode)
    x, scales, biases = promoted((x, scales, biases))
    operands = Operands(x, (Weight(w, scales, biases),))
    return read(operands, "nt" if transpose else "nn", packing), operands.arrays


MATMUL = Function("mlx.core.matmul", bind_matmul, read_dense, ("matmul",), unknown_layout)
OPERATOR = replace(MATMUL, name="mlx.core.array.__matmul__")
ADDMM = Function("mlx.core.addmm", bind_addmm, read_dense, ("addmm",), unknown_layout)
QUANTIZED = Function(
    "mlx.core.quantized_matmul", bind_quantized, read_quantized, ("quantized_matmul",)
)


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
