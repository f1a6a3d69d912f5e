"""A product and its epilogue in one launch."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from autotune.dispatch.matmul import tuned_addmm, tuned_matmul, tuned_quantized_matmul
from autotune.dispatch.matmul_routes import exact_route
from autotune.errors import AutotuneError
from autotune.ops.formats import Quantization
from autotune.ops.matmul import expression
from autotune.ops.matmul.operands import Operands, Weight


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
    if fusable:
        # A miss is counted under the fused problem, so that a recording asks for it to be tuned.
        operands = Operands(x, (weight,), residual)
        if outputs := exact_route(operands, "nt", packing, activation).call(None, *operands.arrays):
            return outputs[0]
    if packing:
        y = tuned_quantized_matmul(x, *weight[:3], **packing.keywords)
        y = y if bias is None else y + bias
    elif bias is None:
        y = tuned_matmul(x, weight.values, transpose_b=True)
    else:
        y = tuned_addmm(bias, x, weight.values, transpose_b=True)
    y = expression.ACTIVATIONS[activation](y) if activation else y
    return y if residual is None else y + residual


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
