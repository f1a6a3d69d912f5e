"""Writes attention in stock MLX, both for any operands and as mlx-lm runs it on its caches."""

import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import cache as memoized
from functools import partial
from itertools import count

import mlx.core as mx

from autotune import stock
from autotune.backends.backend import Backend
from autotune.ops.arrays import waiting_for
from autotune.ops.attention.operands import Operands, random_operands, unflatten
from autotune.ops.attention.problem import Attention
from autotune.ops.operation import Call

# All of a model's layers share one plan, and no model has more layers than this.
_CALLS_PER_PLAN = 128
# Lengths for which no problem is timed, so that cuDNN has no plan for them yet.
_unplanned = count(35, 2)


def stock_call(problem: Attention) -> Call:
    return lambda *arrays: [attend(unflatten(problem, arrays))]


def program_call(problem: Attention, backend: Backend) -> Call:
    if problem.prompt:
        return _prompt_as_mlx_lm(problem, backend)
    if problem.bounded or problem.quantization or problem.mask or problem.sinks:
        run = as_mlx_lm(problem, backend)
        return lambda *arrays: [run(unflatten(problem, arrays))]
    # This costs the host no more than a program's own call.
    how = {"window_size": problem.window or -1, "mask": "causal" if problem.causal else None}
    direct = partial(stock.attention, scale=problem.scale, **how)
    return lambda *arrays: [direct(*arrays)]


def _prompt_as_mlx_lm(problem: Attention, backend: Backend) -> Call:
    """Give a window or padding as one array mask, and a quantized cache to separate products."""
    band = _band(problem, problem.window) if problem.window else None

    def run(*arrays: mx.array) -> list[mx.array]:
        call = unflatten(problem, arrays)
        if problem.window or (problem.planned and problem.mask):
            call = call._replace(causal=False, window=0, mask=call.mask if problem.mask else band)
        if problem.quantization and backend.name == "cuda" and not problem.sinks:
            return [_by_products(dequantized(call))]
        return [attend(call)]

    return run


def planning_us(problem: Attention, backend: Backend) -> float:
    """Measure one call's share of the plan that cuDNN builds for each new length of prompt."""
    if not problem.planned or backend.simulated:
        return 0.0
    return _plan_us(problem.as_recorded, backend) / _CALLS_PER_PLAN


@memoized
def _plan_us(problem: Attention, backend: Backend) -> float:
    def extra_seconds(length: int) -> float:
        short = replace(problem, rows=length, keys=length)
        call, arrays = program_call(short, backend), random_operands(short, 0).arrays
        mx.eval(arrays)
        first, again = timeit.repeat(lambda: mx.eval(call(*arrays)), number=1, repeat=2)
        return first - again

    # A process's first plans also load cuDNN.
    return max(0.0, 1e6 * min(extra_seconds(next(_unplanned)) for _ in range(3)))


def _band(problem: Attention, window: int) -> mx.array:
    """Make a window's mask. A model makes it once for all its layers, so that is not timed."""
    behind = mx.arange(problem.keys - problem.rows, problem.keys)[:, None] - mx.arange(problem.keys)
    mx.eval(band := (behind >= 0) & (behind < window))
    return band


def as_mlx_lm(problem: Attention, backend: Backend) -> Callable[[Operands], mx.array]:
    """Make the call of `problem.unreplayed`. Its length is the problem's, whatever bounds say."""
    plain = problem.unreplayed
    band = _band(plain, problem.window) if plain.mask != problem.mask else None

    def run(call: Operands) -> mx.array:
        caches = [call.keys, call.values]
        if problem.bounded:
            caches = [tuple(part[:, :, : plain.keys] for part in cache) for cache in caches]
            mask = band if call.mask is None else call.mask[..., : plain.keys]
            call = call._replace(causal=plain.causal, window=0, mask=mask, bounds=None)
        if problem.quantization and backend.name == "cuda":
            waiting = ((w, waiting_for(call.queries, scales), b) for w, scales, b in caches)
            caches = [(mx.dequantize(*cache, **call.packing),) for cache in waiting]
        return attend(call._replace(keys=caches[0], values=caches[1]))

    return run


def attend(call: Operands) -> mx.array:
    """Attend with any operands. Bounds become a mask, so every slot must be finite."""
    if len(call.keys) == 3:
        # On CUDA, mlx-lm's products with a quantized cache have no kernel. Nor can they take sinks.
        if not stock.on_cuda() and call.sinks is None:
            return _by_products(call)
        call = dequantized(call)
    mask: mx.array | str | None = "causal" if call.causal else call.mask
    window = call.window or -1
    if call.bounds is not None or (call.causal and call.mask is not None):
        mask, window = whole_mask(call), -1
    arrays = call.queries, call.keys[0], call.values[0]
    return stock.attention(
        *arrays, scale=call.scale, window_size=window, mask=mask, sinks=call.sinks
    )


def dequantized(call: Operands) -> Operands:
    if len(call.keys) == 1:
        return call
    keys, values = (mx.dequantize(*cache, **call.packing) for cache in (call.keys, call.values))
    return call._replace(keys=(keys,), values=(values,))


def held_slots(call: Operands) -> tuple[mx.array, mx.array | None]:
    """Give each slot's distance from the last key, and whether it holds a key at all."""
    if call.bounds is None:
        return mx.arange(call.slots - 1, -1, -1), None
    bounds = call.bounds.reshape(-1, 1, 1, 3)
    start, length, oldest = (bounds[..., i : i + 1] for i in range(3))
    # As a scalar, the count would be written into a fused kernel, which takes seconds to compile.
    count = mx.array([call.slots] * 4)[:1]
    positions = (mx.arange(call.slots, 2 * call.slots) - oldest) % count
    return length - 1 - positions, (positions >= start) & (positions < length)


def whole_mask(call: Operands) -> mx.array | None:
    """Make one mask of the bounds, the causal order, the window and the call's own mask."""
    ages, seen = held_slots(call)
    rows = call.queries.shape[2]
    behind = ages - mx.arange(rows - 1, -1, -1)[:, None]
    if call.causal and rows > 1:
        seen = _both(seen, behind >= 0)
    if call.window:
        seen = _both(seen, mx.abs(behind) < call.window)
    if seen is None or call.mask is None:
        return call.mask if seen is None else seen
    if call.mask.dtype == mx.bool_:
        return seen & call.mask
    return mx.where(seen, call.mask, mx.finfo(call.mask.dtype).min)


def _both(seen: mx.array | None, also: mx.array) -> mx.array:
    return also if seen is None else seen & also


def _by_products(call: Operands) -> mx.array:
    """Attend by mlx-lm's two products, where the heads that share a KV head are a batch axis."""

    def product(x: mx.array, cache: list[mx.array], transpose: bool) -> mx.array:
        if len(cache) == 3:
            return stock.quantized_matmul(x, *cache, transpose=transpose, **call.packing)
        return stock.matmul(x, cache[0].swapaxes(-1, -2) if transpose else cache[0])

    batch, heads, rows, size = call.queries.shape
    kv_heads = call.keys[0].shape[1]
    queries = (call.queries * call.scale).reshape(batch, kv_heads, -1, rows, size)
    keys, values = ([part[:, :, None] for part in cache] for cache in (call.keys, call.values))
    scores = product(queries, keys, transpose=True)
    grouped, scores = scores.shape, scores.reshape(batch, heads, rows, -1)
    if (mask := whole_mask(call)) is not None:
        lowest = mx.finfo(scores.dtype).min
        scores = mx.where(mask, scores, lowest) if mask.dtype == mx.bool_ else scores + mask
    weights = mx.softmax(scores, axis=-1, precise=True).reshape(grouped)
    return product(weights, values, transpose=False).reshape(batch, heads, rows, -1)
