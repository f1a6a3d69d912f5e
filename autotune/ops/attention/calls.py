"""Reads a call as an `Attention`, or says why no kernel may be given its arrays."""

from functools import partial
from typing import Any

import mlx.core as mx

from autotune import stock
from autotune.errors import AutotuneError
from autotune.ops.arrays import NOT_ARRAYS
from autotune.ops.attention import windows
from autotune.ops.attention.operands import SIGNATURE, Cache, Operands
from autotune.ops.attention.problem import MOST_ROWS, UNTUNED_PROMPT, Attention
from autotune.ops.formats import DTYPE_NAMES, packing_from_record, promoted
from autotune.ops.operation import Arrays, Bound, Function, ProblemCall
from autotune.ops.problem import LARGEST_SIZE


def operands_of(
    q: Any, k: Any, v: Any, scale: Any, window_size: Any = -1, mask: Any = None, sinks: Any = None
) -> Operands:
    """From the arguments of `mx.fast.scaled_dot_product_attention`."""
    if type(window_size) is not int or not (window_size == -1 or 0 < window_size <= LARGEST_SIZE):
        raise AutotuneError("window_size is neither -1 nor a positive whole number")
    return _masked(q, (k,), (v,), scale, max(window_size, 0), mask, sinks)


def quantized_operands_of(
    queries: Any,
    q_keys: Any,
    q_values: Any,
    scale: Any,
    mask: Any,
    group_size: Any = 64,
    bits: Any = 8,
) -> Operands:
    """From the arguments of mlx-lm's `quantized_scaled_dot_product_attention`."""
    call = _masked(queries, tuple(q_keys), tuple(q_values), scale, 0, mask, None)
    try:
        if len(call.values) == 3 and call.packing == {"bits": bits, "group_size": group_size}:
            return call
    except (AttributeError, IndexError, ValueError, ZeroDivisionError):
        pass
    raise AutotuneError("the cache is not packed as bits and group_size say")


def _masked(
    queries: Any, keys: Cache, values: Cache, scale: Any, window: int, mask: Any, sinks: Any
) -> Operands:
    if type(scale) not in (float, int):
        raise AutotuneError("the scale is not a Python number")
    causal = type(mask) is str and mask == "causal"
    return Operands(queries, keys, values, scale, causal, window, None if causal else mask, sinks)


def _split(queries: Any, slots: int, mask: Any, window: Any = -1) -> tuple[Any, Any, Any]:
    """Give a call's mask as a word, a window and an array. A known mask leaves only padding."""
    if mask is None or type(mask) is str:
        return mask, window, None
    if (
        type(window) is int
        and window == -1
        and (known := windows.of(mask, queries.shape[2], slots))
    ):
        return "causal", known.size or -1, mask if known.padded else None
    return None, window, mask


def bind_attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: Any,
    window_size: Any = -1,
    mask: Any = None,
    sinks: Any = None,
    force_fused: Any = False,
) -> Bound:
    _, kv_heads, slots, _ = k.shape
    word, window_size, mask = _split(q, slots, mask, window_size)
    # MLX takes the scale as a float, and evaluates an array for it.
    settings = (float(scale) if type(scale) is mx.array else scale, window_size, word, force_fused)
    optional = None if mask is None else mask.dtype, sinks is None, type(window_size)
    cache = kv_heads, (slots - 1).bit_length(), v.shape[3], k.itemsize
    return (q, k, v, mask, sinks), (settings, q.shape, q.dtype, cache, optional)


def read_attention(q: Any, k: Any, v: Any, mask: Any, sinks: Any, *settings: Any) -> ProblemCall:
    scale, window_size, word, force_fused = settings
    if force_fused is not False:
        raise AutotuneError("force_fused asks for MLX's own kernel")
    q, k, v, mask, sinks = promoted((q, k, v), (mask, sinks))
    operands = operands_of(q, k, v, scale, window_size, mask if word is None else word, sinks)
    if operands.causal:
        operands = operands._replace(mask=mask)
    return read(operands), operands.arrays


def bind_quantized(
    queries: Any,
    q_keys: Any,
    q_values: Any,
    scale: Any,
    mask: Any,
    group_size: Any = 64,
    bits: Any = 8,
) -> Bound:
    (keys, _, _), (values, _, _) = q_keys, q_values
    _, kv_heads, slots, _ = keys.shape
    word, window, mask = _split(queries, slots, mask)
    cache = kv_heads, (slots - 1).bit_length(), values.shape[3]
    settings, masked = (scale, word, window, group_size, bits), None if mask is None else mask.dtype
    key = (settings, queries.shape, queries.dtype, cache, masked)
    return (queries, *q_keys, *q_values, mask), key


def read_quantized(queries: Any, *given: Any) -> ProblemCall:
    *cache, mask, scale, word, window, group_size, bits = given
    either = mask if word is None else word
    operands = quantized_operands_of(queries, cache[:3], cache[3:], scale, either, group_size, bits)
    if operands.causal:
        operands = operands._replace(window=max(window, 0), mask=mask)
    return read(operands), operands.arrays


def _form(parts: int, arrays: Arrays) -> object:
    """Give every shape and dtype, but for the number of keys. The cache is in `parts` arrays."""
    slots = arrays[1].shape[2]
    form: list[object] = [min(slots, max(MOST_ROWS, arrays[0].shape[2])), (slots - 1).bit_length()]
    for index, array in enumerate(arrays):
        if isinstance(array, mx.array):
            shape: list[int | None] = list(array.shape)
            # Keys lie along the third axis of the cache, and the last of the mask that follows it.
            axis = 2 if index <= parts else len(shape) - 1
            if 0 < index <= parts + 1 and 0 <= axis < len(shape) and shape[axis] == slots:
                shape[axis] = None
            form += shape, array.dtype
        else:
            form += type(array), None
    return form


ATTENTION = Function(
    "mlx.core.fast.scaled_dot_product_attention",
    bind_attention,
    read_attention,
    form=partial(_form, 2),
)
QUANTIZED = Function(
    "mlx_lm.models.base.quantized_scaled_dot_product_attention",
    bind_quantized,
    read_quantized,
    form=partial(_form, 6),
)


def read(operands: Operands) -> Attention:
    """Find a call's problem. Kernels trust it, so every array is checked.

    Raises:
        AutotuneError: With the reason, when the call can only be left to MLX.
    """
    queries, keys, values = operands[:3]
    optional = (a for a in (operands.mask, operands.sinks, operands.bounds) if a is not None)
    if not all(isinstance(array, mx.array) for array in (queries, *keys, *values, *optional)):
        raise AutotuneError(NOT_ARRAYS)
    if len(keys) != len(values) or len(keys) not in (1, 3):
        raise AutotuneError("keys and values are not both plain or both quantized")
    if any(array.ndim != 4 or array.size == 0 for array in (queries, *keys, *values)):
        raise AutotuneError("queries, keys and values need four axes, none of them empty")
    if queries.dtype not in DTYPE_NAMES:
        raise AutotuneError(f"{queries.dtype} is not a tuned dtype")
    batch, heads, rows, head_size = queries.shape
    packing = packing_from_record(operands.packing) if len(keys) == 3 else None
    problem = Attention(
        heads,
        keys[0].shape[1],
        head_size,
        operands.slots,
        rows,
        DTYPE_NAMES[queries.dtype],
        batch,
        values[0].shape[3] * 32 // packing.bits if packing else values[0].shape[3],
        packing,
        operands.causal,
        operands.window,
        _mask_kind(operands.mask),
        operands.sinks is not None,
        operands.bounds is not None,
        operands.scale,
    )
    if problem.planned and not stock.on_cuda():
        raise AutotuneError(UNTUNED_PROMPT)
    SIGNATURE.check(problem, operands)
    return problem


def _mask_kind(mask: mx.array | None) -> str | None:
    return None if mask is None else "boolean" if mask.dtype == mx.bool_ else "additive"
