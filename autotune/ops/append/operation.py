"""Writes appending in stock MLX, and gathers the parts of the operation."""

from functools import partial

import mlx.core as mx

from autotune import stock
from autotune.backends.backend import Backend
from autotune.ops.append.operands import SIGNATURE, Operands, attending, heads_first, unflatten
from autotune.ops.append.problem import Append
from autotune.ops.append.verification import hard_cases, verify
from autotune.ops.attention.operands import with_spare_slots
from autotune.ops.attention.operation import cuda_warmup
from autotune.ops.attention.stock import as_mlx_lm, attend
from autotune.ops.operation import Call, Operation
from autotune.ops.rope.operation import stock_rotation

_EXAMPLES = (
    Append(8, 2, 128, 333, dims=128, norm=1e-6),
    Append(8, 1, 64, 301, 3, batch=2, causal=True, window=200, sinks=True, dims=64, gain=1.25),
    Append(6, 2, 72, 77, 7, "float16", value_size=64, causal=True, dims=20, traditional=True),
    Append(2, 1, 256, 70, 2, causal=True),
    Append(2, 1, 64, 40, dims=64, norm=1e-6, unit_offset=True),
    Append(4, 2, 72, 40, 3, causal=True, value_size=40, dims=64, norm=1e-6, value_norm=0.25),
)


def stock_call(problem: Append) -> Call:
    """Give a call that is right for any bounds. It copies both buffers, so it is never timed."""

    def call(*arrays: mx.array) -> list[mx.array]:
        given = unflatten(problem, arrays)
        queries, rows = _step(problem, given)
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


def _program_call(problem: Append, backend: Backend) -> Call:
    """Give mlx-lm's step: two rotations, two writes of the new rows, and attention over a slice.

    mlx-lm writes into its buffers in place, which MLX allows only while no launch in flight reads
    them. In a timed chain the last call's attention still does, and each write would copy a whole
    buffer. So the same two writes go to a new small array, and attention does not wait for them.
    """
    run = as_mlx_lm(problem.attention, backend)

    def call(*arrays: mx.array) -> list[mx.array]:
        given = unflatten(problem, arrays)
        queries, rows = _step(problem, given)
        output = run(attending(problem, given, queries, given.keys, given.values, given.bounds))
        return [output.transpose(0, 2, 1, 3).flatten(2), rows]

    return call


def _step(problem: Append, call: Operands) -> tuple[mx.array, mx.array]:
    """Give the rotated queries, and the new rows of the page."""
    queries = _rotated(problem, call, call.queries, call.query_norm)
    keys = _rotated(problem, call, call.new_keys, call.key_norm)
    values = heads_first(call.new_values, problem.value_size)
    if problem.value_norm:
        values = stock.rms_norm(values, None, problem.value_norm)
    return queries, mx.concatenate([keys, values], -1)


def _rotated(problem: Append, call: Operands, rows: mx.array, norm: mx.array | None) -> mx.array:
    if not problem.dims:
        return heads_first(rows, problem.head_size)
    rows = rows.swapaxes(1, 2) if rows.ndim == 4 else rows
    return stock_rotation(problem.rope, rows, norm, call.offsets, call.freqs, problem.gain)


OPERATION = Operation(
    Append,
    SIGNATURE,
    stock_call,
    verify,
    _EXAMPLES,
    hard_cases,
    program_call=_program_call,
    program_inputs=partial(with_spare_slots, SIGNATURE),
    cuda_warmup=cuda_warmup,
)
