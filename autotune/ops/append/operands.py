"""Declares the arrays of a call that appends."""

from typing import Any, NamedTuple

import mlx.core as mx

from autotune.backends.backend import Shape
from autotune.errors import AutotuneError
from autotune.ops.append.problem import PAGE_ROWS, Append
from autotune.ops.arrays import (
    Array,
    Free,
    Random,
    Signature,
    flatten,
    normal,
    on_device,
    resized,
    reused,
)
from autotune.ops.attention import operands as attention
from autotune.ops.rope.operation import rotation_arrays


class Operands(NamedTuple):
    """The outputs are attention's, as (B, L, heads * value size), and the page with L more rows.

    Attributes:
        queries, new_keys, new_values: Each is (B, heads, L, size), or (B, L, heads * size).
        keys, values: The cache's whole buffers, (B, KV heads, slots, size).
        page: (B, KV heads, rows, head size + value size). A row is a key and its value. Rows past
            those that are kept or added hold anything.
        bounds: int32 `[start, length, oldest, first, kept]`, for all sequences or for each. The
            first three are attention's. The page's first `kept` rows stand for the slots from
            `first` on, and the new rows for the slots after those.
        offsets, freqs, query_norm, key_norm: Those of a rotation.
    """

    queries: mx.array
    new_keys: mx.array
    new_values: mx.array
    keys: mx.array
    values: mx.array
    page: mx.array
    bounds: mx.array
    sinks: mx.array | None = None
    offsets: mx.array | None = None
    freqs: mx.array | None = None
    query_norm: mx.array | None = None
    key_norm: mx.array | None = None
    scale: float = 0.0
    window: int = 0

    @property
    def arrays(self) -> list[mx.array]:
        return flatten(self)

    @property
    def rows(self) -> int:
        return self.queries.shape[-2]


def attending(problem: Append, call: Operands, *arrays: mx.array) -> attention.Operands:
    """Make the same call of plain attention, on these queries, keys, values and bounds."""
    queries, keys, values, bounds = arrays
    how = call.scale, problem.causal, call.window, None, call.sinks, bounds
    return attention.Operands(queries, (keys,), (values,), *how)


def heads_first(rows: mx.array, size: int) -> mx.array:
    return rows if rows.ndim == 4 else rows.reshape(*rows.shape[:2], -1, size).transpose(0, 2, 1, 3)


def output_shapes(problem: Append, call: Operands) -> list[Shape]:
    batch = call.queries.shape[0]
    return [(batch, call.rows, problem.heads * problem.value_size), tuple(call.page.shape)]


def _declare(problem: Append) -> Operands:
    """Declare the arrays, drawn for a full cache and a half-full page."""
    dtype, kv_heads, sizes = (
        problem.dtype,
        problem.kv_heads,
        (problem.head_size, problem.value_size),
    )

    def step(heads: int, size: int) -> Array:
        return Array(("batch", "rows", heads * size), dtype, also=("batch", heads, "rows", size))

    def bounds(random: Random) -> mx.array:
        held = problem.keys - problem.rows
        kept, starts = min(PAGE_ROWS // 2, held), attention.left_padding(problem)
        return on_device([[start, problem.keys, 0, held - kept, kept] for start in starts])

    return Operands._make(
        [
            step(problem.heads, problem.head_size),
            *(step(kv_heads, size) for size in sizes),
            *(Array(("batch", kv_heads, "keys", size), dtype, reused(normal())) for size in sizes),
            Array(("batch", kv_heads, Free("page", PAGE_ROWS), sum(sizes)), dtype),
            Array(("batch", 5), "int32", bounds, also=(5,)),
            attention.declare(problem).sinks,
            *(rotation_arrays(problem.rope, "batch") if problem.dims else [None] * 4),
            problem.scale,
            problem.window,
        ]
    )


def _problem_of(problem: Append, page: int, **free: Any) -> Append:
    if page < free["rows"] or not free["scale"]:
        raise AutotuneError("the page is shorter than the step, or the scale is zero")
    return resized(problem, **free)


def _lean(drawn: Operands) -> Operands:
    """Lean each query to its own new key, which a long softmax would otherwise hardly weigh."""
    _, kv_heads, _, size = drawn.keys.shape
    grouped = (*drawn.queries.shape[:2], kv_heads, -1, size)
    queries = drawn.queries.reshape(grouped) + drawn.new_keys.reshape(grouped) / 2
    scale = abs(drawn.scale) * size**0.5
    return drawn._replace(queries=queries.reshape(drawn.queries.shape) / scale)


SIGNATURE = Signature(_declare, _problem_of, _lean)
unflatten, matches, random_operands = SIGNATURE.unflatten, SIGNATURE.matches, SIGNATURE.random
