"""Declares the arrays of an attention call, and draws them as mlx-lm's caches lay them out."""

from functools import partial
from math import prod
from typing import Any, NamedTuple

import mlx.core as mx

from autotune.backends.backend import Shape
from autotune.errors import AutotuneError
from autotune.ops.arrays import (
    Array,
    Free,
    Joint,
    Random,
    Signature,
    flatten,
    normal,
    on_device,
    resized,
)
from autotune.ops.attention.problem import MOST_KEYS, Attention
from autotune.ops.formats import DTYPES
from autotune.ops.problem import LARGEST_SIZE, cdiv

# One array, or a quantized cache's packed words, scales and biases.
Cache = tuple[mx.array, ...]

# mlx-lm grows a cache by this many slots, and stock's choice of kernel depends on it.
GROWTH = 256
# With scores of unit size, a long softmax is so flat that a lost key would not show.
_QUERY_SIZE = 2.0


class Operands(NamedTuple):
    """One call. Keys and values may be views with any strides.

    Attributes:
        queries: (batch, heads, rows, head size).
        keys, values: (batch, KV heads, slots, size).
        window: 0 for none.
        mask: Boolean or additive. It broadcasts to (batch, heads, rows, slots).
        sinks: One score for each head, which takes a share of the softmax and has no value.
        bounds: int32 `[start, length, oldest]`, for all sequences or for each. The keys lie at
            positions `start` up to `length`, the last of which belong to the query rows. Position p
            is in slot `(oldest + p) % slots`. Without bounds, every slot holds a key, in order.
    """

    queries: mx.array
    keys: Cache
    values: Cache
    scale: float
    causal: bool = False
    window: int = 0
    mask: mx.array | None = None
    sinks: mx.array | None = None
    bounds: mx.array | None = None

    @property
    def arrays(self) -> list[mx.array]:
        return flatten(self)

    @property
    def slots(self) -> int:
        return self.keys[0].shape[2]

    @property
    def reach(self) -> int:
        """The window as a kernel takes it: with none, one that is wider than any cache."""
        return min(self.window or MOST_KEYS, MOST_KEYS)

    @property
    def packing(self) -> dict[str, int]:
        """A quantized cache's `bits` and `group_size`, worked out from its shapes."""
        words, scales, _ = self.keys
        size = self.queries.shape[3]
        return {"bits": 32 * words.shape[3] // size, "group_size": size // scales.shape[3]}


def stored_shape(call: Operands, value_size: int) -> tuple[int, ...]:
    """Give a kernel's output shape. Rows come before heads, so a model's reshape is no copy."""
    batch, heads, rows, _ = call.queries.shape
    # With one row the two orders are the same, and the transpose can be spared.
    return (batch, heads, 1, value_size) if rows == 1 else (batch, rows, heads, value_size)


def as_output(call: Operands, stored: mx.array) -> list[mx.array]:
    """View a `stored_shape` array in the shape of attention's output."""
    return [stored if call.queries.shape[2] == 1 else stored.transpose(0, 2, 1, 3)]


def left_padding(problem: Attention) -> list[int]:
    """Give each sequence of random operands its own count of unused first slots."""
    return [3 * i % (problem.keys - problem.rows + 1) for i in range(problem.batch)]


def declare(problem: Attention) -> Operands:
    heads, dtype, keys = problem.heads, problem.dtype, problem.keys

    def causal_mask(random: Random) -> mx.array:
        positions, own = mx.arange(keys), mx.arange(keys - problem.rows, keys)[:, None]
        starts = mx.array(left_padding(problem))[:, None, None, None]
        return (positions <= own) & (positions >= starts)

    def bounds(random: Random) -> mx.array:
        return on_device([[start, keys, 0] for start in left_padding(problem)])

    additive, size = problem.mask == "additive", abs(problem.scale) * problem.head_size**0.5
    # A prompt's scores are rounded to its dtype, and large ones would drown its check in that.
    queries = normal((1.0 if problem.prompt else _QUERY_SIZE) / size)
    scores = Free("mask", (problem.batch, heads if additive else 1, problem.rows, keys))
    mask = Array((scores,), dtype) if additive else Array((scores,), "bool_", causal_mask)
    return Operands(
        Array(("batch", heads, "rows", problem.head_size), dtype, queries),
        _declare_cache(problem, problem.head_size),
        _declare_cache(problem, problem.value_size),
        problem.scale,
        problem.causal,
        problem.window,
        mask if problem.mask else None,
        Array((heads,), dtype, normal(4.0)) if problem.sinks else None,
        Array(("batch", 3), "int32", bounds, also=(3,)) if problem.bounded else None,
    )


def _declare_cache(problem: Attention, size: int) -> Any:
    parts = [(size, problem.dtype)]
    if packing := problem.quantization:
        groups = size // packing.group_size, problem.dtype
        parts = [(size * packing.bits // 32, "uint32"), groups, groups]
    arrays = (Array(("batch", problem.kv_heads, "keys", n), dtype) for n, dtype in parts)
    return Joint(tuple(arrays), partial(_draw_cache, problem, size))


def _problem_of(problem: Attention, mask: Shape = (), **free: Any) -> Attention:
    scores = free["batch"], problem.heads, free["rows"], free["keys"]
    pairs = zip(reversed(mask), reversed(scores), strict=False)
    if len(mask) > 4 or prod(mask) > LARGEST_SIZE or any(n not in (1, own) for n, own in pairs):
        raise AutotuneError("the mask does not broadcast to the scores, or is too large")
    if not free["scale"]:
        raise AutotuneError("the scale is zero")
    return resized(problem, **free)


SIGNATURE = Signature(declare, _problem_of)
unflatten, random_operands = SIGNATURE.unflatten, SIGNATURE.random


def with_spare_slots(
    signature: Signature[Any, Any], problem: Attention, seed: int, like: Any
) -> Any:
    """Draw operands whose whole buffers have grown as mlx-lm's do, past the keys that they hold.

    A wide prompt gets an odd number of keys. Few prompts have a round one, where nothing is padded.
    """
    if problem.wide_prompt:
        problem = problem.at((problem.keys - 1) | 1)
    if not problem.bounded:
        return signature.random(problem, seed, like)
    grown = signature.random(problem.at(cdiv(problem.keys, GROWTH) * GROWTH), seed, like)
    return grown._replace(bounds=signature.random(problem, seed).bounds)


class _Slices(Cache):
    """A cache whose arrays are slices of longer buffers. A copy of it is no longer that."""


def _draw_cache(problem: Attention, size: int, random: Random) -> Cache:
    """Draw whole buffers for a bounded problem, and otherwise the slices that mlx-lm hands out."""
    if random.lent and (problem.bounded or isinstance(random.lent, _Slices)):
        lent: Cache = random.lent
        return lent
    slots = problem.keys if problem.bounded else cdiv(problem.keys + 1, GROWTH) * GROWTH
    buffers = _draw_buffers(problem, slots, size, random.key)
    return _Slices(buffer[:, :, : problem.keys] for buffer in buffers)


def _draw_buffers(problem: Attention, slots: int, size: int, key: mx.array) -> Cache:
    shape, dtype = (problem.batch, problem.kv_heads, slots), DTYPES[problem.dtype]
    packing = problem.quantization
    if packing is None:
        return (mx.random.normal((*shape, size), key=key).astype(dtype),)
    # Every element is exact in the dtype, so that sharp scores test the kernel and not rounding.
    first, second, third = mx.random.split(key, 3)
    codes = mx.random.randint(0, 256, (*shape, size * packing.bits // 8), key=first)
    groups = (*shape, size // packing.group_size)
    steps = mx.random.randint(0, 3, groups, key=second)
    scales = mx.where(steps == 0, -1.0, steps / 2) * 2.0 ** (2 - packing.bits)
    zeros = 2 ** (packing.bits - 1) + mx.random.randint(-2, 2, groups, key=third)
    words = codes.astype(mx.uint8).view(mx.uint32)
    return words, scales.astype(dtype), (-scales * zeros).astype(dtype)
