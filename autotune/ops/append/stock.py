"""Appending in stock MLX: a rotation, two writes to copies of the cache, and masked attention."""

import mlx.core as mx

from autotune import stock
from autotune.ops.append.operands import Operands, attending, heads_first, unflatten
from autotune.ops.append.problem import Append
from autotune.ops.attention.stock import attend
from autotune.ops.operation import Call


def stock_call(problem: Append) -> Call:
    def call(*arrays: mx.array) -> list[mx.array]:
        given = unflatten(problem, arrays)
        queries = _rotated(problem, given, given.queries, given.query_norm)
        keys = _rotated(problem, given, given.new_keys, given.key_norm)
        rows = mx.concatenate([keys, heads_first(given.new_values, problem.value_size)], -1)
        first, kept = (given.bounds.reshape(-1, 1, 1, 5)[..., i : i + 1] for i in (3, 4))
        page = mx.put_along_axis(given.page, kept + mx.arange(given.rows)[:, None], rows, 2)
        # A row that is not in use writes the last that is, once more.
        used = mx.minimum(mx.arange(page.shape[2])[:, None], kept + given.rows - 1)
        latest = mx.split(mx.take_along_axis(page, used, 2), [problem.head_size], -1)
        held = zip((given.keys, given.values), latest, strict=True)
        whole = [mx.put_along_axis(buffer, first + used, new, 2) for buffer, new in held]
        output = attend(attending(problem, given, queries, *whole, given.bounds[..., :3]))
        return [output.transpose(0, 2, 1, 3).flatten(2), page]

    return call


def _rotated(problem: Append, call: Operands, rows: mx.array, norm: mx.array | None) -> mx.array:
    rows = heads_first(rows, problem.head_size)
    if not problem.dims:
        return rows
    rows = stock.rms_norm(rows, norm, problem.norm) if problem.norm else rows
    if problem.gain != 1:
        rows = rows.at[..., : problem.dims].multiply(problem.gain)
    how = {"traditional": problem.traditional, "base": None, "scale": 1.0}
    return stock.rope(rows, problem.dims, offset=call.offsets, freqs=call.freqs, **how)
