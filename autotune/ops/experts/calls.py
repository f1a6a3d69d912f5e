"""Reads a call's arrays as an `ExpertProduct`, or says why no kernel may be given them."""

from typing import Any

import mlx.core as mx

from autotune.errors import AutotuneError
from autotune.ops.experts import layout
from autotune.ops.experts.operands import SIGNATURE, Operands
from autotune.ops.experts.problem import ExpertProduct
from autotune.ops.fields import check_choice
from autotune.ops.formats import DTYPE_NAMES, Quantization, promoted
from autotune.ops.matmul.operands import Weight
from autotune.ops.operation import Bound, Function, ProblemCall
from autotune.ops.problem import cdiv

NO_ARRAYS = "expert kernels need MLX arrays, with rhs_indices and no lhs_indices"
_INDEX_TYPES = (mx.uint32, mx.int32)


def read(
    operands: Operands,
    packing: Quantization | None = None,
    promised_sorted: bool = False,
    activation: str | None = None,
    transpose: bool = True,
) -> ExpertProduct:
    """Find the problem of these arrays. Kernels trust it, so every array is checked.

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
    last, shared, fanout = operands.weights[-1].values, 0, 0
    if operands.shared_x is not None:
        shared = cdiv(operands.shared_x.shape[-1], x.shape[-1])
    elif last.ndim == 2:
        shared, fanout = cdiv(last.shape[0], width), (1, *indices.shape)[-1]
    problem = ExpertProduct(
        indices.size // (combine or fanout or 1),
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
        shared,
        operands.shared_gate is not None,
        fanout,
        indices.shape[-1] if indices.ndim > 1 else None,
    )
    SIGNATURE.check(problem, operands)
    return problem


def bind_gather_qmm(
    x: Any,
    w: Any,
    /,
    scales: Any,
    biases: Any = None,
    lhs_indices: Any = None,
    rhs_indices: Any = None,
    transpose: Any = True,
    group_size: Any = None,
    bits: Any = None,
    mode: Any = "affine",
    global_scale: Any = None,
    *,
    sorted_indices: Any = False,
) -> Bound:
    plain = lhs_indices is None and type(sorted_indices) is bool, global_scale is None
    settings = (plain, transpose, group_size, bits, mode, sorted_indices)
    key = (settings, x.shape, w.shape, rhs_indices.shape, x.dtype, scales.itemsize)
    return (x, w, scales, biases, rhs_indices), key


def read_gather_qmm(
    x: Any, w: Any, scales: Any, biases: Any, indices: Any, *settings: Any
) -> ProblemCall:
    (right_only, unscaled), transpose, group_size, bits, mode, promised_sorted = settings
    if not (right_only and unscaled):
        raise AutotuneError("expert kernels take no global_scale" if right_only else NO_ARRAYS)
    x, scales, biases = promoted((x, scales, biases))
    operands = Operands(x, (Weight(w, scales, biases),), indices)
    packing = Quantization.of(bits, group_size, mode)
    problem = read(operands, packing, promised_sorted, None, transpose)
    if reason := layout.why_illegal(w, swapped=False):
        raise AutotuneError(reason)
    return problem, operands.arrays


def bind_gather_mm(
    a: Any,
    b: Any,
    /,
    lhs_indices: Any = None,
    rhs_indices: Any = None,
    *,
    sorted_indices: Any = False,
) -> Bound:
    settings = (lhs_indices is None and type(sorted_indices) is bool, sorted_indices, None)
    return (a, b, rhs_indices), (settings, a.shape, b.shape, rhs_indices.shape, a.dtype, b.itemsize)


def read_gather_mm(
    a: Any, b: Any, indices: Any, right_only: bool, promised_sorted: Any, view: bool
) -> ProblemCall:
    """Kernels read stacks that are stored as (experts, N, K), so b must be a `view` of one."""
    if not (right_only and isinstance(b, mx.array) and b.ndim > 1):
        raise AutotuneError(NO_ARRAYS)
    if not view:
        raise AutotuneError(layout.why_illegal(b, swapped=True) or layout.NOT_SWAPPED)
    a, stored = promoted((a, b.swapaxes(-1, -2)))
    operands = Operands(a, (Weight(stored),), indices)
    return read(operands, None, promised_sorted), operands.arrays


def _is_view(b: Any, layer: object) -> bool:
    return isinstance(b, mx.array) and layout.why_illegal(b, swapped=True) is None


GATHER_QMM = Function("mlx.core.gather_qmm", bind_gather_qmm, read_gather_qmm)
GATHER_MM = Function("mlx.core.gather_mm", bind_gather_mm, read_gather_mm, is_view=_is_view)


def _check_indices(x: mx.array, indices: mx.array) -> None:
    if indices.dtype not in _INDEX_TYPES:
        raise AutotuneError(f"the indices are {indices.dtype}, where a kernel needs 32 bits")
    if x.ndim < 2 or x.shape[-2] != 1:
        raise AutotuneError("expert kernels take one row for each index")
