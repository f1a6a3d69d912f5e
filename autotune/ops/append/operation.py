"""Writes appending in stock MLX, and gathers the parts of the operation."""

import mlx.core as mx

from autotune.ops.append.operands import SIGNATURE, Operands, attending, heads_first, unflatten
from autotune.ops.append.problem import Append
from autotune.ops.append.verification import hard_cases, verify
from autotune.ops.attention.operation import cuda_warmup
from autotune.ops.attention.stock import attend
from autotune.ops.operation import Call, Operation
from autotune.ops.rope.operation import stock_rotation

_EXAMPLES = (
    Append(8, 2, 128, 333, dims=128, norm=1e-6),
    Append(8, 1, 64, 301, 3, batch=2, causal=True, window=200, sinks=True, dims=64, gain=1.25),
    Append(6, 2, 72, 77, 7, "float16", value_size=64, causal=True, dims=20, traditional=True),
    Append(2, 1, 256, 70, 2, causal=True),
)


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
    if not problem.dims:
        return heads_first(rows, problem.head_size)
    rows = rows.swapaxes(1, 2) if rows.ndim == 4 else rows
    return stock_rotation(problem.rope, rows, norm, call.offsets, call.freqs, problem.gain)


OPERATION = Operation(
    Append, SIGNATURE, stock_call, verify, _EXAMPLES, hard_cases, cuda_warmup=cuda_warmup
)
