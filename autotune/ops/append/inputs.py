"""Random operands to time and verify on, and the hard cases."""

from collections.abc import Iterator
from dataclasses import replace

import mlx.core as mx
import numpy as np

from autotune.ops.append.operands import Operands, heads_first
from autotune.ops.append.problem import PAGE_ROWS, Append
from autotune.ops.formats import DTYPES
from autotune.ops.rope.operation import FAR_POSITION, frequencies

# Enough keys for a kernel to split them, and few enough to be cheap.
_RAGGED = 547


def random_operands(problem: Append, seed: int, like: Operands | None = None) -> Operands:
    """Unevaluated operands for a full cache and a half-full page, in the buffers of `like`."""
    draws, dtype = iter(mx.random.split(mx.random.key(seed), 9)), DTYPES[problem.dtype]
    batch, rows, kv_heads, slots = problem.batch, problem.rows, problem.kv_heads, problem.keys
    sizes = problem.head_size, problem.value_size

    def normal(*shape: int, loc: float = 0.0, scale: float = 1.0) -> mx.array:
        return mx.random.normal(shape, loc=loc, scale=scale, key=next(draws)).astype(dtype)

    new_keys, new_values = (normal(batch, rows, kv_heads * size) for size in sizes)
    # Each query leans to its own new key, which a long softmax would otherwise hardly weigh.
    lean = new_keys.reshape(batch, rows, kv_heads, 1, -1) / 2
    queries = normal(batch, rows, kv_heads, problem.group, sizes[0]) + lean
    queries = queries.reshape(batch, rows, -1) / (abs(problem.scale) * sizes[0] ** 0.5)
    if like is not None and like.keys.shape[2] == slots:
        keys, values = like.keys, like.values
    else:
        keys, values = (normal(batch, kv_heads, slots, size) for size in sizes)
    page = normal(batch, kv_heads, PAGE_ROWS, sum(sizes))
    kept = min(PAGE_ROWS // 2, slots - rows)
    bounds = [
        [3 * i % (slots - rows + 1), slots, 0, slots - rows - kept, kept] for i in range(batch)
    ]
    sinks = normal(problem.heads, scale=4.0) if problem.sinks else None
    rotation: list[mx.array | None] = [None] * 4
    if problem.dims:
        offsets = _on_the_device(mx.array([seed % 32 + i for i in range(batch + 2)]))[:batch]
        rotation[:2] = offsets, _on_the_device(frequencies(1e4, problem.dims))
    if problem.norm:
        rotation[2:] = (normal(sizes[0], loc=1.0, scale=0.25) for _ in range(2))
    arrays = queries, new_keys, new_values, keys, values, page, _on_the_device(mx.array(bounds))
    return Operands._make([*arrays, sinks, *rotation, problem.scale, problem.window])


def _on_the_device(array: mx.array) -> mx.array:
    """As in a step. CUDA's MLX leaves in the host's memory what Python made, and any 8 bytes."""
    return array + 0


def hard_cases(problem: Append, operands: Operands) -> Iterator[tuple[str, Operands]]:
    """Calls that share the problem's entry, with NaN wherever a kernel must not look."""
    least, most = problem.size_range
    slots = min(least + _RAGGED, most)
    for rows in set(problem.row_range):
        full, ring = PAGE_ROWS - rows, slots // 2
        bounds = [
            [0, rows, 0, 0, 0],
            [5, _RAGGED // 2 + rows, 0, _RAGGED // 2 - full, full],
            [slots // 3, slots, ring, ring - rows - 7, 7],
        ]
        call = random_operands(replace(problem, batch=len(bounds), rows=rows, keys=slots), 1)
        yield f"{rows} rows in a new page, a full one and a ring", among_nan(call, bounds)
    call = random_operands(replace(problem, batch=2, keys=slots), 2)
    sizes = problem.head_size, problem.head_size, problem.value_size
    call = Operands._make([*map(heads_first, call[:3], sizes), *call[3:]])
    call = call._replace(offsets=mx.array(FAR_POSITION)) if problem.dims else call
    length = problem.rows + 9
    yield "heads before tokens, and one distant position", among_nan(call, [0, length, 0, 2, 7])


def among_nan(call: Operands, bounds: list[int] | list[list[int]]) -> Operands:
    """The call with these bounds, and with NaN in each slot and page row that they leave out."""
    start, length, oldest, first, kept = np.reshape(bounds, (-1, 1, 1, 1, 5)).transpose(
        4, 0, 1, 2, 3
    )
    slots = np.arange(call.keys.shape[2])[:, None]
    positions = (slots - oldest) % len(slots)
    paged = (slots >= first) & (slots < first + kept + call.rows)
    held = mx.array((positions >= start) & (positions < length) & ~paged)
    keys, values = (mx.where(held, buffer, mx.nan) for buffer in (call.keys, call.values))
    page = mx.where(mx.array(np.arange(call.page.shape[2])[:, None] < kept), call.page, mx.nan)
    return call._replace(keys=keys, values=values, page=page, bounds=mx.array(bounds))
