"""Checks the page against a float64 rotation, and then attention over the cache with that page."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import mlx.core as mx
import numpy as np

from autotune.ops import accuracy
from autotune.ops.accuracy import Matrix, WrongResult, to_float64
from autotune.ops.append.operands import (
    Operands,
    attending,
    heads_first,
    output_shapes,
    random_operands,
)
from autotune.ops.append.problem import PAGE_ROWS, Append
from autotune.ops.attention import verification
from autotune.ops.attention.operands import GROWTH
from autotune.ops.rope.operation import FAR_POSITION, rotated

# Enough keys for a kernel to split them, and few enough to be cheap.
_RAGGED = 547


def verify(problem: Append, call: Operands, found: Sequence[mx.array]) -> float:
    """Give the greatest of the relative errors in norm, or raise `WrongResult`."""
    dtype, size, batch = call.queries.dtype, problem.head_size, call.queries.shape[0]
    accuracy.check_shapes(found, output_shapes(problem, call), dtype)
    new_keys = _rotated(problem, call, call.new_keys, call.key_norm)
    new_values = to_float64(heads_first(call.new_values, problem.value_size))
    before, after = to_float64(call.page), to_float64(found[1])
    places = np.broadcast_to(to_float64(call.bounds), (batch, 5))[:, 3:].astype(int).tolist()
    keys, values, errors = mx.array(call.keys), mx.array(call.values), []
    for i, (first, kept) in enumerate(places):
        end = kept + call.rows
        limit, added = accuracy.LIMITS[problem.dtype], after[i, :, kept:end, size:]
        if problem.value_norm:
            normed = accuracy.rms_norm(new_values[i], mx.array(1.0), problem.value_norm)
            errors.append(accuracy.check_values(added, normed, limit))
        elif not np.array_equal(added, new_values[i]):
            raise WrongResult("the page does not hold the new values")
        if not np.array_equal(after[i, :, :kept], before[i, :, :kept]):
            raise WrongResult("the page does not hold its old rows")
        errors.append(accuracy.check_values(after[i, :, kept:end, :size], new_keys[i], limit))
        keys[i, :, first : first + end] = found[1][i, :, :end, :size]
        values[i, :, first : first + end] = found[1][i, :, :end, size:]
    queries = mx.array(_rotated(problem, call, call.queries, call.query_norm).astype(np.float32))
    plain = attending(problem, call, queries.astype(dtype), keys, values, call.bounds[..., :3])
    output = heads_first(found[0], problem.value_size)
    return max(verification.verify(problem.attention, plain, [output]), *errors)


def _rotated(problem: Append, call: Operands, rows: mx.array, norm: mx.array | None) -> Matrix:
    """Rotate in float64, giving heads before tokens."""
    rows = heads_first(rows, problem.head_size)
    if call.offsets is None or call.freqs is None:
        return to_float64(rows)
    positions = to_float64(call.offsets).reshape(-1, 1) + np.arange(call.rows)
    # An angle is held in float32, here as in MLX.
    angles = (positions[..., None] / to_float64(call.freqs)).astype(np.float32).astype(np.float64)
    turned = rotated(problem.rope, rows.swapaxes(1, 2), norm, angles)
    turned[..., : problem.dims] *= problem.gain
    return turned


def hard_cases(problem: Append, operands: Operands) -> Iterator[tuple[str, Operands]]:
    """Yield calls that share the problem's entry, with NaN wherever a kernel must not look."""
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
    if least < GROWTH:
        yield "the shortest buffers", random_operands(problem.at(least), 3)
    call = random_operands(replace(problem, batch=2, keys=slots), 2)
    sizes = problem.head_size, problem.head_size, problem.value_size
    call = Operands._make([*map(heads_first, call[:3], sizes), *call[3:]])
    call = call._replace(offsets=mx.array(FAR_POSITION)) if problem.dims else call
    length = problem.rows + 9
    yield "heads before tokens, and one distant position", among_nan(call, [0, length, 0, 2, 7])


def among_nan(call: Operands, bounds: list[int] | list[list[int]]) -> Operands:
    """Give the call these bounds, and NaN in each slot and page row that they leave out."""
    start, length, oldest, first, kept = np.transpose(bounds).reshape(5, -1, 1, 1, 1)
    slots = np.arange(call.keys.shape[2])[:, None]
    positions = (slots - oldest) % len(slots)
    paged = (slots >= first) & (slots < first + kept + call.rows)
    held = mx.array((positions >= start) & (positions < length) & ~paged)
    keys, values = (mx.where(held, buffer, mx.nan) for buffer in (call.keys, call.values))
    page = mx.where(mx.array(np.arange(call.page.shape[2])[:, None] < kept), call.page, mx.nan)
    return call._replace(keys=keys, values=values, page=page, bounds=mx.array(bounds))
