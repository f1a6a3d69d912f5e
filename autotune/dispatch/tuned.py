"""The public functions that run a winner where there is one, and otherwise make MLX's own call."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from autotune import stock
from autotune.dispatch.wrapping import wrapper
from autotune.errors import AutotuneError
from autotune.ops.attention import calls as attention
from autotune.ops.experts import calls as experts
from autotune.ops.formats import Quantization, promoted
from autotune.ops.matmul import calls, expression
from autotune.ops.matmul.operands import Operands, Weight
from autotune.ops.matmul.regions import LARGEST_EXACT_M
from autotune.ops.operation import Bound, Function, ProblemCall, unknown_layout

F = TypeVar("F", bound=Callable[..., Any])
Pair = tuple[mx.array, mx.array]
# Below this a low part, 2^-24 of its high part, falls out of float32's normal range.
_SMALLEST = 2.0**-100


def _public(name: str, function: Function, own: F, doc: str) -> F:
    """Dispatch `own` under a public name, with the signature that `function` declares."""
    if stock.TOO_OLD:
        return own
    call = wrapper(function, own)
    call.__name__ = call.__qualname__ = name
    call.__module__, call.__doc__ = "autotune", doc
    return call


def _bind_matmul(a: Any, b: Any, *, transpose_a: bool = False, transpose_b: bool = False) -> Bound:
    size, shape = a.size, b.shape
    if size > LARGEST_EXACT_M * shape[-1 if transpose_b else -2] and not transpose_a:
        size = calls.size_range(a, b)
    settings = (True, transpose_a, transpose_b, True if transpose_b else None)
    return (a, b, None), (settings, size, shape, a.dtype, b.itemsize)


def _matmul(
    a: mx.array,
    b: mx.array,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    stream: Any = None,
) -> mx.array:
    if transpose_a:
        a = _transposed(a, stream)
    if transpose_b:
        b = (
            b.T
            if stream is None and type(b) is mx.array and b.ndim == 2
            else _transposed(b, stream)
        )
    return stock.matmul(a, b, stream=stream)


def _bind_addmm(
    c: Any,
    a: Any,
    b: Any,
    alpha: float = 1.0,
    beta: float = 1.0,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Bound:
    _, (settings, *sizes) = _bind_matmul(a, b, transpose_a=transpose_a, transpose_b=transpose_b)
    return (a, b, c), ((calls.is_unit(alpha, beta), *settings[1:]), c.ndim, *sizes)


def _addmm(
    c: mx.array,
    a: mx.array,
    b: mx.array,
    alpha: float = 1.0,
    beta: float = 1.0,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    stream: Any = None,
) -> mx.array:
    left = _transposed(a, stream) if transpose_a else a
    right = _transposed(b, stream) if transpose_b else b
    return stock.addmm(c, left, right, alpha, beta, stream=stream)


def _transposed(matrix: mx.array, stream: Any) -> mx.array:
    """Swap the last two axes. As with `.T`, a vector is its own transpose."""
    if isinstance(matrix, mx.array) and matrix.ndim < 2:
        return matrix
    return mx.swapaxes(matrix, -1, -2, stream=stream)


MATMUL = Function("autotune.tuned_matmul", _bind_matmul, calls.read_dense, is_view=unknown_layout)
ADDMM = Function("autotune.tuned_addmm", _bind_addmm, calls.read_dense, is_view=unknown_layout)

tuned_matmul = _public(
    "tuned_matmul",
    MATMUL,
    _matmul,
    """`mx.matmul`, through the winner for this shape if there is one.

    Args:
        transpose_a, transpose_b: Swap that operand's last two axes first. Prefer
            `tuned_matmul(x, w, transpose_b=True)` to passing `w.T`, whose layout must be assumed.
    """,
)
tuned_addmm = _public(
    "tuned_addmm",
    ADDMM,
    _addmm,
    "`mx.addmm`, `alpha * (a @ b) + beta * c`, through the winner for this shape if there is one.",
)
tuned_quantized_matmul = _public(
    "tuned_quantized_matmul",
    calls.QUANTIZED,
    stock.quantized_matmul,
    "`mx.quantized_matmul`, through the winner for this shape and format if there is one.",
)
tuned_gather_qmm = _public(
    "tuned_gather_qmm",
    experts.GATHER_QMM,
    stock.gather_qmm,
    "`mx.gather_qmm`, through the winner for this shape and format if there is one.",
)
tuned_gather_mm = _public(
    "tuned_gather_mm",
    experts.GATHER_MM,
    stock.gather_mm,
    """`mx.gather_mm`, through the winner for this shape if there is one.

    Kernels read weights that are stored as (experts, N, K), so pass `w.swapaxes(-1, -2)` as `b`,
    made at the call, as mlx-lm does. Any other `b` is left to MLX, and never copied.
    """,
)
tuned_attention = _public(
    "tuned_attention",
    attention.ATTENTION,
    stock.attention,
    """`mx.fast.scaled_dot_product_attention`, through the winner for this call if there is one.

    Keys and values are read where they lie, so slices of a cache cost no copy.
    """,
)


def tuned_linear(
    x: mx.array,
    w: mx.array | Sequence[mx.array],
    bias: mx.array | None = None,
    *,
    activation: str | None = None,
    residual: mx.array | None = None,
    scales: mx.array | None = None,
    biases: mx.array | None = None,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
) -> mx.array:
    """`activation(x @ w.T + bias) + residual`, in one launch where that won.

    Args:
        w: The NxK weight. A quantized one is either what `mx.quantize` returns, or the packed
            array with `scales` and `biases`; `group_size`, `bits` and `mode` name its format.
        activation: None, "relu", "gelu" or "silu".
    """
    weight, packing = linear_weight(w, bias, scales, biases, group_size, bits, mode)
    if activation is not None and activation not in tuple(expression.ACTIVATIONS):
        known = ", ".join(expression.ACTIVATIONS)
        raise AutotuneError(f"unknown activation {activation!r}; choose from {known}")
    fusable = activation or residual is not None or (packing and bias is not None)
    # A miss is counted under the fused problem too, so that a recording asks for it to be tuned.
    return (_fused if fusable else _unfused)(x, weight, residual, packing, activation)


def linear_weight(
    w: Any, bias: Any, scales: Any, biases: Any, group_size: Any, bits: Any, mode: Any
) -> tuple[Weight, Quantization | None]:
    """The weight and its format, from either way of giving them to `tuned_linear`."""
    if isinstance(w, tuple | list):
        if len(w) not in (2, 3) or scales is not None or biases is not None:
            raise AutotuneError("give (packed, scales[, biases]) as w, or as keywords, not both")
        w, scales, biases = (*w, None)[:3]
    if scales is None and (biases is not None or bits or group_size):
        raise AutotuneError("a quantized weight needs its scales")
    packing = None if scales is None else Quantization.of(bits, group_size, mode)
    return Weight(w, scales, biases, bias), packing


def _bind_linear(x: Any, weight: Any, residual: Any, packing: Any, activation: Any) -> Bound:
    _, (_, *sizes) = _bind_matmul(x, weight.values, transpose_b=True)
    optional = [None if a is None else a.itemsize for a in (weight.scales, weight.bias, residual)]
    return (x, *weight[:4], residual), ((packing, activation), *sizes, *optional)


def _read_linear(x: Any, w: Any, scales: Any, biases: Any, bias: Any, *others: Any) -> ProblemCall:
    residual, packing, activation = others
    x, w, scales, biases, bias, residual = promoted((x, w, scales, biases), (bias, residual))
    operands = Operands(x, (Weight(w, scales, biases, bias),), residual)
    return calls.read(operands, "nt", packing, activation), operands.arrays


def _unfused(x: mx.array, weight: Any, residual: Any, packing: Any, activation: Any) -> mx.array:
    if packing:
        y = tuned_quantized_matmul(x, *weight[:3], **packing.keywords)
        y = y if weight.bias is None else y + weight.bias
    elif weight.bias is None:
        y = tuned_matmul(x, weight.values, transpose_b=True)
    else:
        y = tuned_addmm(weight.bias, x, weight.values, transpose_b=True)
    y = expression.ACTIVATIONS[activation](y) if activation else y
    return y if residual is None else y + residual


LINEAR = Function("autotune.tuned_linear", _bind_linear, _read_linear)
_fused = wrapper(LINEAR, _unfused)


def extended_matmul(a: np.ndarray | Pair, b: np.ndarray | Pair) -> Pair:
    """`a @ b` as a (high, low) pair of float32 arrays, whose sum has some 14 digits.

    Each matrix is a float64 NumPy array or such a pair. The product runs on the GPU once its
    shape is tuned with `--precision extended`, and otherwise in float64 on the CPU, at once.
    """
    (x, x_low), (values, low) = _pair("a", a), _pair("b", b)
    if x.shape[1] != values.shape[0]:
        raise AutotuneError(f"cannot multiply shapes {x.shape} and {values.shape}")
    high, low = _extended(Operands(x, (Weight(values, low=low),), x_low=x_low), "nn")
    return high, low


def _pair(name: str, matrix: Any) -> Pair:
    if isinstance(matrix, np.ndarray) and matrix.dtype == np.float64:
        largest = np.abs(matrix[np.isfinite(matrix)]).max(initial=0)
        if largest > np.finfo(np.float32).max or 0 < largest < _SMALLEST:
            raise AutotuneError(f"{name} is outside the range of a float32 pair; scale it first")
        matrix = expression.split_float64(matrix)
    parts = list(matrix) if isinstance(matrix, tuple | list) else []
    parts = [mx.array(p) if isinstance(p, np.ndarray) and p.dtype == "f4" else p for p in parts]
    if len(parts) != 2 or not all(isinstance(p, mx.array) and p.dtype == mx.float32 for p in parts):
        raise AutotuneError(f"{name} must be a float64 NumPy array or a (high, low) float32 pair")
    high, low = parts
    if high.ndim != 2 or high.shape != low.shape:
        raise AutotuneError(f"{name} must be a matrix, with both its parts of one shape")
    return high, low


def _bind_extended(operands: Operands, layout: str) -> Bound:
    return operands.arrays, ((layout,), operands.x.shape, operands.weights[0].values.shape)


def _read_extended(x: Any, values: Any, low: Any, x_low: Any, layout: str) -> ProblemCall:
    operands = Operands(x, (Weight(values, low=low),), x_low=x_low)
    return calls.read(operands, layout), operands.arrays


_EXTENDED = Function("autotune.extended_matmul", _bind_extended, _read_extended)
_extended = wrapper(_EXTENDED, expression.in_float64)
