"""Reads a call's arrays as an `ExpertProduct`, or says why no kernel may be given them."""

from typing import Any

import mlx.core as mx

from autotune.errors import AutotuneError
from autotune.ops.experts import layout
from autotune.ops.experts.operands import SIGNATURE, Operands
from autotune.ops.experts.problem import ExpertProduct
from autotune.ops.fields import check_choice
from autotune.ops.formats import DTYPE_NAMES, Quantization
from autotune.ops.matmul.operands import Weight

NO_ARRAYS = "expert kernels need MLX arrays, with rhs_indices and no lhs_indices"
_INDEX_TYPES = (mx.uint32, mx.int32)


def read(
    operands: Operands,
    packing: Quantization | None = None,
    promised_sorted: bool = False,
    activation: str | None = None,
    transpose: bool = True,
) -> ExpertProduct:
    """The problem that these arrays pose. Kernels trust it, so every array is checked.

    Raises:
        AutotuneError: With the reason, when the call can only be left to MLX.
    """
    x, first, indices = operands.x, operands.weights[0], operands.indices
    if not all(isinstance(a, mx.array) for a in (x, first.values, indices, *operands.arrays)):
        raise AutotuneError(NO_ARRAYS)
    if any(array.size == 0 for array in operands.arrays):
        raise AutotuneError("an operand is empty")
    if x.dtype not in DTYPE_NAMES:
        raise AutotuneError(f"{x.dtype} is not a tuned dtype")
    if first.values.ndim != 3:
        raise AutotuneError("the experts' weights are not one stack of matrices")
    check_choice("sorted_indices", promised_sorted, (False, True))
    check_choice("transpose", transpose, (False, True))
    _check_indices(x, indices)
    combine = 0 if operands.scores is None else (1, *indices.shape)[-1]
    _, rows, words = first.values.shape
    width = rows if transpose or not packing else words * 32 // packing.bits
    problem = ExpertProduct(
        indices.size // (combine or 1),
        width,
        x.shape[-1],
        first.values.shape[0],
        DTYPE_NAMES[x.dtype],
        packing,
        promised_sorted and operands.fanout == 1,
        first.bias is not None,
        activation,
        combine,
        operands.residual is not None,
        operands.scores is not None and operands.scores.dtype == mx.float32,
        "nt" if transpose else "nn",
        indices.shape[-1] if indices.ndim > 1 else None,
    )
    SIGNATURE.check(problem, operands)
    return problem


def read_gather_qmm(
    x: mx.array,
    w: mx.array,
    /,
    scales: mx.array,
    biases: mx.array | None = None,
    lhs_indices: mx.array | None = None,
    rhs_indices: mx.array | None = None,
    transpose: bool = True,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    global_scale: mx.array | None = None,
    *,
    sorted_indices: bool = False,
) -> tuple[ExpertProduct, list[mx.array]]:
    if global_scale is not None:
        raise AutotuneError("expert kernels take no global_scale")
    operands = Operands(x, (Weight(w, scales, biases),), _right_only(lhs_indices, rhs_indices))
    problem = read(
        operands, Quantization.of(bits, group_size, mode), sorted_indices, None, transpose
    )
    _check_layout(w, swapped=False)
    return problem, operands.arrays


def read_gather_mm(
    a: mx.array,
    b: mx.array,
    /,
    lhs_indices: mx.array | None = None,
    rhs_indices: mx.array | None = None,
    *,
    sorted_indices: bool = False,
) -> tuple[ExpertProduct, list[mx.array]]:
    problem = dense_problem(a, b, lhs_indices, rhs_indices, sorted_indices)
    _check_layout(b, swapped=True)
    return problem, [a, b.swapaxes(-1, -2), _right_only(lhs_indices, rhs_indices)]


def dense_problem(
    a: mx.array, b: mx.array, lhs_indices: Any, rhs_indices: Any, promised_sorted: bool
) -> ExpertProduct:
    """What `mx.gather_mm` poses, if `b` turns out to be a transposed view."""
    stored = b.swapaxes(-1, -2) if isinstance(b, mx.array) and b.ndim > 1 else b
    operands = Operands(a, (Weight(stored),), _right_only(lhs_indices, rhs_indices))
    return read(operands, None, promised_sorted)


def _check_layout(stack: mx.array, swapped: bool) -> None:
    if reason := layout.why_illegal(stack, swapped):
        raise AutotuneError(reason)


def _right_only(lhs_indices: Any, rhs_indices: Any) -> mx.array:
    if lhs_indices is not None or rhs_indices is None:
        raise AutotuneError(NO_ARRAYS)
    indices: mx.array = rhs_indices
    return indices


def _check_indices(x: mx.array, indices: mx.array) -> None:
    if indices.dtype not in _INDEX_TYPES:
        raise AutotuneError(f"the indices are {indices.dtype}, where a kernel needs 32 bits")
    if x.ndim < 2 or x.shape[-2] != 1:
        raise AutotuneError("expert kernels take one row for each index")
