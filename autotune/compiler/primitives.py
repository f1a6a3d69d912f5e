"""The lowering: for each kind of node, the call of MLX that makes it again."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import mlx.core as mx

from autotune import stock
from autotune.backends import shared_buffer
from autotune.compiler import custom_kernels, indexing
from autotune.compiler.graph import CONSTANT, INPUT, ITEM, LAUNCH, Call, Node
from autotune.errors import Fallback

# MLX's names for its modes of quantization, in the order of their numbers.
MODES = ("affine", "mxfp4", "mxfp8", "nvfp4")

# Their inputs are of one dtype, and broadcast to the result.
ELEMENTWISE: dict[str, Callable[..., mx.array]] = {
    **{
        kind: getattr(mx, kind.lower())
        for kind in [
            "Abs",
            "Add",
            "ArcCos",
            "ArcCosh",
            "ArcSin",
            "ArcSinh",
            "ArcTan",
            "ArcTan2",
            "ArcTanh",
            "Ceil",
            "Conjugate",
            "Cos",
            "Cosh",
            "Divide",
            "Erf",
            "ErfInv",
            "Exp",
            "Expm1",
            "Floor",
            "Greater",
            "Imag",
            "Less",
            "Log1p",
            "LogAddExp",
            "Maximum",
            "Minimum",
            "Multiply",
            "Negative",
            "Power",
            "Real",
            "Remainder",
            "Round",
            "Sigmoid",
            "Sign",
            "Sin",
            "Sinh",
            "Square",
            "Subtract",
            "Tan",
            "Tanh",
        ]
    },
    "FloorDivide": mx.floor_divide,
    "GreaterEqual": mx.greater_equal,
    "LessEqual": mx.less_equal,
    "LogicalAnd": mx.logical_and,
    "LogicalNot": mx.logical_not,
    "LogicalOr": mx.logical_or,
    "NotEqual": mx.not_equal,
    "Select": mx.where,
}
# Each of these is in the order of MLX's numbers for them.
_BITWISE = (mx.bitwise_and, mx.bitwise_or, mx.bitwise_xor, mx.left_shift, mx.right_shift)
_REDUCTIONS = (mx.all, mx.any, mx.sum, mx.prod, mx.min, mx.max)
_SCANS = (mx.cummax, mx.cummin, mx.cumsum, mx.cumprod)
SUM = _REDUCTIONS.index(mx.sum)

Inputs = Sequence[mx.array]


def is_default_index(index: Node, operand: Node) -> bool:
    """Say whether a gathered product's index is the one that MLX makes when it is given none."""
    while index.kind == "Broadcast":
        index = index.inputs[0]
    counted = index.inputs[0] if index.kind == "Reshape" else index
    batch = operand.shape[:-2]
    return (index.shape, counted.kind, counted.arguments) == (batch, "Arange", (0, prod(batch), 1))


def _indices(node: Node, a: Inputs, left_sorted: bool, right_sorted: bool) -> dict[str, Any]:
    """MLX takes one index for sorted only if the other is not given."""
    left = None if right_sorted or is_default_index(node.inputs[-2], node.inputs[0]) else a[-2]
    right = None if left_sorted else a[-1]
    return {
        "lhs_indices": left,
        "rhs_indices": right,
        "sorted_indices": left_sorted or right_sorted,
    }


def _packing(group_size: int, bits: int, mode: int) -> dict[str, Any]:
    return {"group_size": group_size, "bits": bits, "mode": MODES[mode]}


def _packed(arrays: Inputs, mode: int) -> dict[str, mx.array]:
    """Name what follows a packed weight."""
    return dict(zip(("scales", "global_scale" if mode else "biases"), arrays, strict=False))


def _gather_qmm(
    node: Node, a: Inputs, size: int, bits: int, mode: int, transpose: bool, left: bool, right: bool
) -> mx.array:
    if len(a) != (5 if mode else 6):
        raise Fallback("it gathers a quantized product with a global scale")
    named = _packed(a[2:-2], mode) | _packing(size, bits, mode) | _indices(node, a, left, right)
    return stock.gather_qmm(a[0], a[1], transpose=transpose, **named)


def _quantize(node: Node, a: Inputs, size: int, bits: int, mode: int, undo: bool) -> Any:
    packing = _packing(size, bits, mode)
    if undo:
        return mx.dequantize(a[0], **_packed(a[1:], mode), **packing, dtype=node.dtype)
    return mx.quantize(a[0], **packing, global_scale=a[1] if len(a) > 1 else None)


def _block_masked(node: Node, a: Inputs, size: int) -> mx.array:
    masks = {3: ("mask_out",), 4: ("mask_lhs", "mask_rhs"), 5: ("mask_out", "mask_lhs", "mask_rhs")}
    return mx.block_masked_mm(*a[:2], size, **dict(zip(masks.get(len(a), ()), a[2:], strict=True)))


def _convolution(
    node: Node, a: Inputs, strides: Any, low: Any, high: Any, holes: Any, spread: Any, groups: int,
    flip: bool,
) -> mx.array:  # fmt: skip
    return mx.conv_general(*a, strides, (low, high), holes, spread, groups, flip)


def _pad(node: Node, a: Inputs, axes: Any, low: Any, high: Any) -> mx.array:
    widths = [(0, 0)] * a[0].ndim
    for axis, *width in zip(axes, low, high, strict=True):
        widths[axis] = tuple(width)
    return mx.pad(a[0], widths, constant_values=a[1])


def _fft(node: Node, a: Inputs, axes: Any, inverse: bool, real: bool, odd: bool) -> mx.array:
    function = getattr(mx.fft, "i" * inverse + "r" * real + "fftn")
    return function(a[0], [(node if inverse else a[0]).shape[axis] for axis in axes], axes)


def _equal(node: Node, a: Inputs, nan_too: bool) -> mx.array:
    return (a[0] == a[1]) | (mx.isnan(a[0]) & mx.isnan(a[1])) if nan_too else mx.equal(*a)


def _random_bits(node: Node, a: Inputs, shape: Any, width: int) -> mx.array:
    """Python reaches the generator only by splitting a key, which gives an even count of words."""
    if width != 4 or node.size % 2 or a[0].ndim > 1:
        raise Fallback("it draws random bits in a form that MLX's Python cannot make again")
    return mx.random.split(a[0], node.size // 2).reshape(shape)


def _optional(weight: mx.array) -> mx.array | None:
    """A norm that is given no weight holds a scalar in its place."""
    return weight if weight.ndim else None


def _rms_norm(node: Node, a: Inputs, eps: float) -> mx.array:
    return stock.rms_norm(a[0], _optional(a[1]), eps)


def _layer_norm(node: Node, a: Inputs, eps: float) -> mx.array:
    return mx.fast.layer_norm(a[0], _optional(a[1]), _optional(a[2]), eps)


def _gradients(norm: Callable[..., mx.array]) -> Callable[..., Any]:
    def lowered(node: Node, a: Inputs, eps: float) -> Any:
        return mx.vjp(lambda *arrays: norm(node, arrays, eps), list(a[:-1]), [a[-1]])[1]

    return lowered


def _rope(
    node: Node, a: Inputs, dims: int, traditional: bool, base: float, scale: float, forward: bool
) -> mx.array:
    angles = {"base": None, "freqs": a[2]} if len(a) > 2 else {"base": base}

    def rotated(x: mx.array) -> mx.array:
        return stock.rope(x, dims, traditional=traditional, scale=scale, offset=a[1], **angles)

    return rotated(a[0]) if forward else mx.vjp(rotated, [a[0]], [a[0]])[1][0]


def _attention(
    node: Node, a: Inputs, scale: float, causal: bool, sinks: bool, window: int, sums: bool,
    fused: bool,
) -> mx.array:  # fmt: skip
    mask = a[3] if len(a) - sinks > 3 else "causal" if causal else None
    named = {"window_size": window, "sinks": a[-1] if sinks else None, "force_fused": fused}
    return stock.attention(*a[:3], scale=scale, mask=mask, **named)


def _reshape(node: Node, a: Inputs, *arguments: Any) -> mx.array:
    return shared_buffer.reshaped(a[0], node.shape)


def _broadcast(node: Node, a: Inputs, *arguments: Any) -> mx.array:
    return mx.broadcast_to(a[0], node.shape)


RESHAPES = ("Reshape", "ExpandDims", "Squeeze", "Flatten", "Unflatten")
# Each takes the node, its inputs' arrays, and then the primitive's arguments.
_PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{kind: lambda n, a, *, make=make: make(*a) for kind, make in ELEMENTWISE.items()},
    **dict.fromkeys(RESHAPES, _reshape),
    **indexing.PRIMITIVES,
    "AddMM": lambda n, a, alpha, beta: stock.addmm(a[2], a[0], a[1], alpha, beta),
    "Arange": lambda n, a, start, stop, step: mx.arange(start, stop, step, n.dtype),
    "ArgPartition": lambda n, a, kth, axis: mx.argpartition(*a, kth, axis),
    "ArgReduce": lambda n, a, kind, axis: (mx.argmin, mx.argmax)[kind](*a, axis, keepdims=True),
    "ArgSort": lambda n, a, axis: mx.argsort(*a, axis),
    "AsStrided": lambda n, a, shape, strides, offset: mx.as_strided(*a, shape, strides, offset),
    "AsType": lambda n, a, dtype: a[0].astype(dtype),
    "BitwiseBinary": lambda n, a, kind: _BITWISE[kind](*a),
    "BlockMaskedMM": _block_masked,
    "Broadcast": _broadcast,
    "Cholesky": lambda n, a, upper: mx.linalg.cholesky(*a, upper),
    "Concatenate": lambda n, a, axis: mx.concatenate(list(a), axis),
    "Convolution": _convolution,
    "CustomKernel": custom_kernels.lower,
    "Depends": lambda n, a: mx.depends(list(a[: (kept := len(n.results))]), list(a[kept:])),
    "DivMod": lambda n, a: mx.divmod(*a),
    "Eig": lambda n, a, vectors: (mx.linalg.eig if vectors else mx.linalg.eigvals)(*a),
    "Eigh": lambda n, a, half, vectors: (mx.linalg.eigvalsh, mx.linalg.eigh)[vectors](*a, half),
    "Equal": _equal,
    "FFT": _fft,
    "Full": lambda n, a: mx.full(n.shape, a[0], n.dtype),
    "GatherMM": lambda n, a, left, right: stock.gather_mm(*a[:2], **_indices(n, a, left, right)),
    "GatherQMM": _gather_qmm,
    "Hadamard": lambda n, a, scale: mx.hadamard_transform(*a, scale),
    "Inverse": lambda n, a, tri, upper: mx.linalg.tri_inv(*a, upper) if tri else mx.linalg.inv(*a),
    "LayerNorm": _layer_norm,
    "LayerNormVJP": _gradients(_layer_norm),
    "Log": lambda n, a, base: (mx.log2, mx.log10, mx.log)[base](*a),
    "LogSumExp": lambda n, a: mx.logsumexp(*a, -1, keepdims=True),
    "Matmul": lambda n, a: stock.matmul(*a),
    "Pad": _pad,
    "Partition": lambda n, a, kth, axis: mx.partition(*a, kth, axis),
    "QRF": lambda n, a: mx.linalg.qr(*a),
    "Quantize": _quantize,
    "QuantizedMatmul": lambda n, a, size, bits, mode, transpose: stock.quantized_matmul(
        *a[:2], **_packed(a[2:], mode), transpose=transpose, **_packing(size, bits, mode)
    ),
    "RMSNorm": _rms_norm,
    "RMSNormVJP": _gradients(_rms_norm),
    "RandomBits": _random_bits,
    "Reduce": lambda n, a, kind, axes: _REDUCTIONS[kind](*a, axes, keepdims=True),
    "RoPE": _rope,
    "SVD": lambda n, a, vectors: mx.linalg.svd(*a, vectors),
    "ScaledDotProductAttention": _attention,
    "Scan": lambda n, a, kind, axis, reverse, inclusive: _SCANS[kind](
        *a, axis, reverse=reverse, inclusive=inclusive
    ),
    "SearchSorted": lambda n, a, right: mx.searchsorted(*a, "right" if right else "left"),
    "Softmax": lambda n, a, precise: mx.softmax(*a, -1, precise=precise),
    "Sort": lambda n, a, axis: mx.sort(*a, axis),
    "Split": lambda n, a, indices, axis: mx.split(*a, list(indices), axis),
    "Sqrt": lambda n, a, reciprocal: (mx.rsqrt if reciprocal else mx.sqrt)(*a),
    "Transpose": lambda n, a, axes: a[0].transpose(axes),
    "View": lambda n, a, dtype: a[0].view(dtype),
}
# How many of a primitive's arguments each of those reads. The views need only the node's shape.
_KNOWN = {
    kind: make.__code__.co_argcount - 2
    for kind, make in _PRIMITIVES.items()
    if make not in (_reshape, _broadcast)
}


def is_fully_known(node: Node) -> bool:
    """Say whether the lowering surely makes this node. A later MLX may add an argument."""
    if node.kind in (INPUT, CONSTANT, ITEM) or type(node.arguments) is Call:
        return True
    if node.kind not in _PRIMITIVES or node.kind == "CustomKernel":
        return False
    return len(node.arguments) == _KNOWN.get(node.kind, len(node.arguments))


def is_same(node: Node, other: Node) -> bool:
    if (node.kind, node.shape, node.dtype) != (other.kind, other.shape, other.dtype):
        return False
    read = custom_kernels.parse if node.kind == "CustomKernel" else lambda each: each.arguments
    return bool(read(node) == read(other))


def lower(node: Node, arrays: Sequence[Any]) -> Any:
    """Make a node's array from those of its inputs, or its list of arrays if it has several."""
    kind, arguments = node.kind, node.arguments
    if kind == CONSTANT:
        return arguments
    if kind == ITEM:
        made = arrays[0][arguments]
    elif kind == LAUNCH:
        made = arguments.plan(*arrays)
    elif type(arguments) is Call:
        made = arguments.run(arrays)
    else:
        made = _PRIMITIVES[kind](node, arrays, *arguments[: _KNOWN.get(kind)])
    if node.dtype is None:
        return made
    array = made if isinstance(made, mx.array) else made[0]
    if (array.shape, array.dtype) != (node.shape, node.dtype):
        raise Fallback(f"its {kind} could not be made again")
    return array
