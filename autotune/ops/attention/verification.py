"""Checks an output against float64 for one KV head, and against float32 everywhere."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import mlx.core as mx
import numpy as np

from autotune.ops import accuracy
from autotune.ops.accuracy import Indices, Matrix, WrongResult, to_float64, to_numpy
from autotune.ops.attention import stock
from autotune.ops.attention.operands import GROWTH, Cache, Operands, random_operands
from autotune.ops.attention.problem import MOST_ROWS, Attention
from autotune.stock import matmul

# A float32 score is only this exact, relative to its size, and so then is its weight.
_SCORE_ROUNDING = 1e-6
# The float32 check looks for misplaced work. It may run in TF32, and so cannot judge rounding.
_SLACK = 0.1
# Up to this many elements of cache, every head is checked in float64.
_SMALL_CACHE = 2**21
# A query that is this multiple of a key scores over 88, the most whose exponential is finite.
_SHARPNESS = 32.0
# Of a prompt, this many rows are checked in float64.
_CHECKED_ROWS = 48
# Where MLX's attention is not fused it rounds scores and weights to the dtype, for mlx-lm and for
# a prompt's rewrites alike. They get a wider limit, and a pointed score that is only just enough.
_PROMPT_SLACK, _PROMPT_SCORE = 2, 16.0


def verify(problem: Attention, operands: Operands, found: Sequence[mx.array]) -> float:
    """Give the relative error in norm of a candidate's output, or raise `WrongResult`."""
    batch, heads, rows, _ = operands.queries.shape
    accuracy.check_shapes(found, [(batch, heads, rows, problem.value_size)], operands.queries.dtype)
    sequences, kv_heads = range(batch), range(problem.kv_heads)
    items = batch * problem.kv_heads * operands.slots * (problem.head_size + problem.value_size)
    slack = _PROMPT_SLACK if problem.prompt else 1
    picked = accuracy.spread(rows, _CHECKED_ROWS, seed=0)
    if items > _SMALL_CACHE or len(picked) < rows:
        _compare_whole(operands, found[0], _SLACK * slack)
        sequences, kv_heads = sequences[-1:], kv_heads[-1:]
    ours = to_float64(found[0][sequences.start :, kv_heads.start * problem.heads_per_kv :])[
        :, :, picked
    ]
    references = (_reference(operands, i, kv_heads.start, picked) for i in sequences)
    wanted, tops = zip(*references, strict=True)
    limit = max(accuracy.LIMITS[problem.dtype] * slack, _SCORE_ROUNDING * max(tops))
    return accuracy.check_values(ours, np.array(wanted), limit)


def _reference(call: Operands, sequence: int, first: int, picked: Indices) -> tuple[Matrix, float]:
    """Compute in float64 the `picked` rows from KV head `first` on, and the largest score's size.

    Those heads are taken together, since each array that is fetched from a GPU costs a wait.
    """
    batch, heads, rows, _ = call.queries.shape
    group = heads // call.keys[0].shape[1]
    own = slice(first * group, None)
    start, length, oldest = 0, call.slots, 0
    if call.bounds is not None:
        start, length, oldest = np.broadcast_to(to_numpy(call.bounds), (batch, 3))[sequence]
    positions = np.arange(max(start, 0), length)
    slots = (oldest + positions) % call.slots
    keys, values = (_decoded(call, c, sequence, first) for c in (call.keys, call.values))
    if len(slots) < call.slots or oldest:
        keys, values = keys[:, slots], values[:, slots]
    queries = to_float64(call.queries[sequence, own])[:, picked]
    packed = len(keys), group * len(picked)
    scores = call.scale * (queries.reshape(*packed, -1) @ keys.swapaxes(1, 2))
    scores = scores.reshape(*queries.shape[:2], len(slots))
    largest = float(abs(scores).max(initial=0.0))
    behind = (length - rows + picked)[:, None] - positions
    seen = ((behind >= 0) | (not call.causal)) & (abs(behind) < (call.window or np.inf))
    if call.mask is not None:
        whole = mx.broadcast_to(call.mask, (batch, heads, rows, call.slots))
        mask = to_float64(whole[sequence, own])[:, picked][..., slots]
        scores += np.where(mask, 0.0, -np.inf) if call.mask.dtype == mx.bool_ else mask
    scores = np.where(seen, scores, -np.inf)
    sinks = -np.inf if call.sinks is None else to_float64(call.sinks[own])[:, None, None]
    top = np.maximum(scores.max(axis=-1, keepdims=True, initial=-np.inf), sinks)
    top[np.isneginf(top)] = 0.0
    weights = np.exp(scores - top)
    totals = weights.sum(axis=-1, keepdims=True) + np.exp(sinks - top)
    sums = (weights.reshape(*packed, len(slots)) @ values).reshape(*queries.shape[:2], -1)
    return sums / np.where(totals == 0, 1.0, totals), largest


def _decoded(call: Operands, cache: Cache, sequence: int, first: int) -> Matrix:
    parts = [part[sequence, first:] for part in cache]
    if len(parts) == 1:
        return to_float64(parts[0])
    words, bits = to_numpy(parts[0]), call.packing["bits"]
    codes = words[..., None] >> np.arange(0, 32, bits, dtype=np.uint32) & (2**bits - 1)
    scales, biases = (to_float64(part)[..., None] for part in parts[1:])
    groups = codes.reshape(*scales.shape[:3], -1)
    return (groups * scales + biases).reshape(*words.shape[:2], -1)


def _compare_whole(call: Operands, found: mx.array, slack: float) -> None:
    """Bound every element, on the device. NaN fails."""
    plain = stock.dequantized(filled(call, 0.0))
    mask, sinks = stock.whole_mask(call), call.sinks
    seen = mx.array(True)
    if mask is not None:
        seen = mask if mask.dtype == mx.bool_ else mask > mx.finfo(mask.dtype).min
        # Stock has no one answer for a row that sees nothing.
        seen = mx.atleast_1d(seen).any(axis=-1, keepdims=True)
        mask = mask if mask.dtype == mx.bool_ else mask.astype(mx.float32)
    q, k, v = (a.astype(mx.float32) for a in (call.queries, plain.keys[0], plain.values[0]))
    sinks = None if sinks is None else sinks.astype(mx.float32)
    wanted = stock.attend(Operands(q, (k,), (v,), call.scale, mask=mask, sinks=sinks))
    wanted = mx.where(seen, wanted, 0.0)
    typical = mx.sqrt(mx.mean(wanted**2, axis=-1, keepdims=True))
    if not mx.all(mx.abs(found - wanted) <= slack * (typical + mx.abs(wanted)) + 1e-6).item():
        raise WrongResult("an element is further from stock's than rounding explains")


def hard_cases(problem: Attention, operands: Operands) -> Iterator[tuple[str, Operands]]:
    """Yield calls that share the problem's entry, and that ordinary operands would not try."""
    least, most = problem.size_range
    if problem.prompt:
        rows = problem.row_range[1] - 3
        longest = replace(problem, rows=rows, keys=max(rows, least), batch=2 if problem.mask else 1)
        for each in (problem, longest):
            yield f"{each.rows} rows, pointed at the edges", _pointed(random_operands(each, 1))
        return
    yield "scores that overflow a naive softmax", _pointed(random_operands(problem, 1, operands))
    # A short cache keeps these cheap.
    ragged = min(least + 2 * GROWTH + 35, most)
    for rows in set(problem.row_range) - {problem.rows}:
        yield f"{rows} rows", _pointed(random_operands(replace(problem, rows=rows, keys=ragged), 1))
    if problem.mask:
        yield "a fully masked row", _first_row_masked(operands)
    if problem.bounded and least < GROWTH:
        yield "the shortest buffers", random_operands(problem.at(least), 3)
    if problem.bounded:
        slots, rows = ragged, problem.rows
        bounds = [[0, 1, 0], [slots // 3, slots - 7, slots // 2], [5, min(rows + 290, slots), 0]]
        batch = random_operands(replace(problem, batch=len(bounds), keys=slots), 2)
        yield "one key, a ring and padding, among NaN", among_nan(batch, mx.array(bounds))


def _pointed(call: Operands) -> Operands:
    """Point each query at one key, most of them next to the edges of what it sees."""
    _, heads, rows, size = call.queries.shape
    window, keys = call.window or call.slots, stock.dequantized(call).keys[0]
    chosen = []
    for head, row in product(range(heads), range(rows)):
        own = call.slots - rows + row
        choices = (own, own - window, own + 1, own - window + 1, 0, head * 7919 % call.slots)
        chosen.append(min(max(choices[(head + row) % len(choices)], 0), call.slots - 1))
    # On CUDA a product picks rows at once, where a gather would first be compiled.
    picks = mx.array(chosen).reshape(keys.shape[1], -1, 1) == mx.arange(call.slots)
    queries = matmul(picks.astype(keys.dtype), keys).reshape(call.queries.shape)
    sharpness = _PROMPT_SCORE / size**0.5 if rows > MOST_ROWS else _SHARPNESS
    return call._replace(queries=queries * (sharpness / (abs(call.scale) * size**0.5)))


def _first_row_masked(call: Operands) -> Operands:
    assert call.mask is not None
    mask = mx.array(call.mask)
    mask[0, 0, 0] = False if mask.dtype == mx.bool_ else -mx.inf
    return call._replace(mask=mask)


def among_nan(call: Operands, bounds: mx.array) -> Operands:
    """Give the call these bounds, and NaN in every slot that they leave out."""
    return filled(call._replace(bounds=bounds), mx.nan)


def filled(call: Operands, filling: float) -> Operands:
    """Put `filling` in every slot that holds no key."""
    _, held = stock.held_slots(call)
    if held is None:
        return call
    rows = held.swapaxes(2, 3)
    keys, values = (
        tuple(a if a.dtype == mx.uint32 else mx.where(rows, a, filling) for a in cache)
        for cache in (call.keys, call.values)
    )
    return call._replace(keys=keys, values=values)
