"""Reads a call as an `Attention`, or says why no kernel may be given its arrays."""

from typing import Any

import mlx.core as mx

from autotune.errors import AutotuneError
from autotune.ops.attention.operands import Cache, Operands
from autotune.ops.attention.problem import Attention
from autotune.ops.formats import DTYPE_NAMES, packing_from_record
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


def read_call(*arguments: Any, **keywords: Any) -> tuple[Attention, list[mx.array]]:
    operands = operands_of(*arguments, **keywords)
    return read(operands), operands.arrays


def read_quantized_call(*arguments: Any, **keywords: Any) -> tuple[Attention, list[mx.array]]:
    operands = quantized_operands_of(*arguments, **keywords)
    return read(operands), operands.arrays


def read(operands: Operands) -> Attention:
    """The problem that a call poses. Kernels trust it, so every array is checked.

    Raises:
        AutotuneError: With the reason, when the call can only be left to MLX.
    """
    queries, keys, values = operands[:3]
    if not all(isinstance(array, mx.array) for array in operands.arrays):
        raise AutotuneError("an operand is not an MLX array")
    if len(keys) != len(values) or len(keys) not in (1, 3):
        raise AutotuneError("keys and values are not both plain or both quantized")
    if any(array.ndim != 4 or array.size == 0 for array in (queries, *keys, *values)):
        raise AutotuneError("queries, keys and values need four axes, none of them empty")
    if queries.dtype not in DTYPE_NAMES:
        raise AutotuneError(f"{queries.dtype} is not a tuned dtype")
    if not operands.scale:
        raise AutotuneError("the scale is zero")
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
        _mask_kind(operands),
        operands.sinks is not None,
        operands.bounds is not None,
        operands.scale,
    )
    _check_cache("keys", keys, problem, head_size, queries.dtype)
    _check_cache("values", values, problem, problem.value_size, queries.dtype)
    if operands.sinks is not None:
        _check("sinks", operands.sinks, (heads,), queries.dtype)
    if (bounds := operands.bounds) is not None:
        _check("bounds", bounds, (3,) if bounds.ndim == 1 else (batch, 3), mx.int32)
    return problem


def matches(problem: Attention, operands: Operands) -> bool:
    try:
        return read(operands).key == problem.key
    except AutotuneError:
        return False


def _mask_fits(mask: mx.array, scores: tuple[int, ...]) -> bool:
    """Whether a mask broadcasts to the shape of the scores."""
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    return mask.ndim <= len(scores) and all(own in (1, wanted) for own, wanted in pairs)


def _mask_kind(operands: Operands) -> str | None:
    mask, queries = operands.mask, operands.queries
    if mask is None:
        return None
    if not _mask_fits(mask, (*queries.shape[:3], operands.slots)) or mask.size > LARGEST_SIZE:
        raise AutotuneError("the mask does not broadcast to the scores, or is too large")
    if mask.dtype not in (mx.bool_, queries.dtype):
        raise AutotuneError(f"the dtypes are mixed: the mask is {mask.dtype}, not {queries.dtype}")
    return "boolean" if mask.dtype == mx.bool_ else "additive"


def _check_cache(name: str, cache: Cache, problem: Attention, size: int, dtype: mx.Dtype) -> None:
    parts = [(size, dtype)]
    if packing := problem.quantization:
        parts = [(size * packing.bits // 32, mx.uint32), *[(size // packing.group_size, dtype)] * 2]
    for array, (width, kind) in zip(cache, parts, strict=True):
        _check(name, array, (problem.batch, problem.kv_heads, problem.keys, width), kind)


def _check(name: str, array: mx.array, shape: tuple[int, ...], dtype: mx.Dtype) -> None:
    # Reasons are counted by their text, so it must not change with the number of keys.
    if tuple(array.shape) != shape:
        raise AutotuneError(f"the shape of the {name} does not fit the other arrays")
    if array.dtype != dtype:
        raise AutotuneError(f"the dtypes are mixed: the {name} are {array.dtype}, not {dtype}")
