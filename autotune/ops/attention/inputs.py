"""Random operands to time and verify on, laid out as mlx-lm's caches are, and the hard cases."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import mlx.core as mx

from autotune import stock
from autotune.ops.attention.operands import Cache, Operands
from autotune.ops.attention.problem import Attention
from autotune.ops.attention.stock import dequantized, held_slots
from autotune.ops.formats import DTYPES
from autotune.ops.problem import cdiv

# mlx-lm grows a cache by this many slots, and stock's choice of kernel depends on it.
_GROWTH = 256
# With scores of unit size, a long softmax is so flat that a lost key would not show.
_QUERY_SIZE = 2.0
# A query that is this multiple of a key scores over 88, the most whose exponential is finite.
_SHARPNESS = 32.0


class _Drawn(Operands):
    """Operands that remember the buffers of which their keys and values are slices."""

    buffers: tuple[Cache, ...] = ()


def random_operands(problem: Attention, seed: int, like: Operands | None = None) -> Operands:
    """Unevaluated operands, which share the buffers of `like` if those are long enough."""
    draws = iter(mx.random.split(mx.random.key(seed), 5))
    dtype, batch, keys = DTYPES[problem.dtype], problem.batch, problem.keys

    def normal(*shape: int, scale: float = 1.0) -> mx.array:
        return mx.random.normal(shape, scale=scale, key=next(draws)).astype(dtype)

    size = _QUERY_SIZE / (abs(problem.scale) * problem.head_size**0.5)
    queries = normal(batch, problem.heads, problem.rows, problem.head_size, scale=size)
    slots = keys if problem.bounded else cdiv(keys + 1, _GROWTH) * _GROWTH
    buffers = like.buffers if isinstance(like, _Drawn) else ()
    held = buffers[0][0].shape[2] if buffers else 0
    if held < slots or (problem.bounded and held > slots):
        sizes = problem.head_size, problem.value_size
        buffers = tuple(_random_cache(problem, slots, size, next(draws)) for size in sizes)
    padding = 3 * mx.arange(batch, dtype=mx.int32) % (keys - problem.rows + 1)
    mask = bounds = None
    if problem.mask == "additive":
        mask = normal(batch, problem.heads, problem.rows, keys)
    elif problem.mask:
        positions, own = mx.arange(keys), mx.arange(keys - problem.rows, keys)[:, None]
        mask = (positions <= own) & (positions >= padding[:, None, None, None])
    if problem.bounded:
        bounds = padding[:, None] * mx.array([1, 0, 0]) + mx.array([0, keys, 0])
    sinks = normal(problem.heads, scale=4.0) if problem.sinks else None
    caches = [tuple(part[:, :, :keys] for part in cache) for cache in buffers]
    settings = problem.scale, problem.causal, problem.window
    drawn = _Drawn(queries, caches[0], caches[1], *settings, mask, sinks, bounds)
    drawn.buffers = buffers
    return drawn


def _random_cache(problem: Attention, slots: int, size: int, key: mx.array) -> Cache:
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


def hard_cases(problem: Attention, operands: Operands) -> Iterator[tuple[str, Operands]]:
    """Calls that share the problem's entry, and that ordinary operands would not try."""
    least, most = problem.size_range
    yield "scores that overflow a naive softmax", _pointed(operands)
    # A short cache keeps these cheap.
    ragged = min(least + 2 * _GROWTH + 35, most)
    for rows in set(problem.row_range) - {problem.rows}:
        yield f"{rows} rows", _pointed(random_operands(replace(problem, rows=rows, keys=ragged), 1))
    if problem.mask:
        yield "a fully masked row", _first_row_masked(operands)
    if problem.bounded:
        slots, rows = ragged, problem.rows
        bounds = [[0, 1, 0], [slots // 3, slots - 7, slots // 2], [5, min(rows + 290, slots), 0]]
        batch = random_operands(replace(problem, batch=len(bounds), keys=slots), 2)
        yield "one key, a ring and padding, among NaN", among_nan(batch, mx.array(bounds))


def _pointed(call: Operands) -> Operands:
    """Each query singles out one key, most of them on either side of the edges of what it sees."""
    _, heads, rows, size = call.queries.shape
    window, keys = call.window or call.slots, dequantized(call).keys[0]
    chosen = []
    for head, row in product(range(heads), range(rows)):
        own = call.slots - rows + row
        choices = (own, own - window, own + 1, own - window + 1, 0, head * 7919 % call.slots)
        chosen.append(min(max(choices[(head + row) % len(choices)], 0), call.slots - 1))
    # On CUDA a product picks rows at once, where a gather would first be compiled.
    picks = mx.array(chosen).reshape(keys.shape[1], -1, 1) == mx.arange(call.slots)
    queries = stock.matmul(picks.astype(keys.dtype), keys).reshape(call.queries.shape)
    return call._replace(queries=queries * (_SHARPNESS / (abs(call.scale) * size**0.5)))


def _first_row_masked(call: Operands) -> Operands:
    assert call.mask is not None
    mask = mx.array(call.mask)
    mask[0, 0, 0] = False if mask.dtype == mx.bool_ else -mx.inf
    return call._replace(mask=mask)


def among_nan(call: Operands, bounds: mx.array) -> Operands:
    """The call with these bounds, and with NaN in every slot that they leave out."""
    return filled(call._replace(bounds=bounds), mx.nan)


def filled(call: Operands, filling: float) -> Operands:
    """The call with `filling` in every slot that holds no key."""
    _, held = held_slots(call)
    if held is None:
        return call
    rows = held.swapaxes(2, 3)
    keys, values = (
        tuple(a if a.dtype == mx.uint32 else mx.where(rows, a, filling) for a in cache)
        for cache in (call.keys, call.values)
    )
    return call._replace(keys=keys, values=values)
