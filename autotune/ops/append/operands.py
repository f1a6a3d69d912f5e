"""The arrays of one call that appends, and the check that they pose its problem."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from autotune.backends.backend import Shape
from autotune.errors import AutotuneError
from autotune.ops.append.problem import Append
from autotune.ops.attention import operands as attention
from autotune.ops.formats import DTYPES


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
        return [array for array in self[:-2] if array is not None]

    @property
    def rows(self) -> int:
        return self.queries.shape[-2]


def attending(problem: Append, call: Operands, *arrays: mx.array) -> attention.Operands:
    """The same call of plain attention, on these queries, keys, values and bounds."""
    queries, keys, values, bounds = arrays
    how = call.scale, problem.causal, call.window, None, call.sinks, bounds
    return attention.Operands(queries, (keys,), (values,), *how)


def heads_first(rows: mx.array, size: int) -> mx.array:
    return rows if rows.ndim == 4 else rows.reshape(*rows.shape[:2], -1, size).transpose(0, 2, 1, 3)


def unflatten(problem: Append, arrays: Sequence[mx.array]) -> Operands:
    rest = iter(arrays[7:])
    present = (problem.sinks, problem.dims, problem.dims, problem.norm, problem.norm)
    optional = [next(rest) if wanted else None for wanted in present]
    return Operands._make([*arrays[:7], *optional, problem.scale, problem.window])


def output_shapes(problem: Append, call: Operands) -> list[Shape]:
    batch = call.queries.shape[0]
    return [(batch, call.rows, problem.heads * problem.value_size), tuple(call.page.shape)]


def matches(problem: Append, call: Operands) -> bool:
    if call.queries.ndim < 3 or call.keys.ndim != 4 or call.page.ndim != 4:
        return False
    batch, rows, slots, dtype = call.queries.shape[0], call.rows, call.keys.shape[2], problem.dtype
    try:
        posed = Append.from_record(
            {**problem.to_record(), "batch": batch, "rows": rows, "keys": slots}
        )
    except AutotuneError:
        return False
    heads, kv_heads, sizes = (
        problem.heads,
        problem.kv_heads,
        (problem.head_size, problem.value_size),
    )
    steps = (heads, sizes[0]), (kv_heads, sizes[0]), (kv_heads, sizes[1])
    half = DTYPES[dtype]
    wanted: list[tuple[list[Shape], mx.Dtype]] = []
    wanted += [([(batch, n, rows, size), (batch, rows, n * size)], half) for n, size in steps]
    wanted += [([(batch, kv_heads, slots, size)], half) for size in sizes]
    wanted += [([(batch, kv_heads, max(call.page.shape[2], rows), sum(sizes))], half)]
    wanted += [([(5,), (batch, 5)], mx.int32)]
    wanted += [([(heads,)], half)] if problem.sinks else []
    if problem.dims:
        wanted += [([(), (batch,)], mx.int32), ([(problem.dims // 2,)], mx.float32)]
    wanted += [([sizes[:1]], half)] * (2 if problem.norm else 0)
    arrays = call.arrays
    return (posed.key, len(arrays)) == (problem.key, len(wanted)) and all(
        tuple(array.shape) in shapes and array.dtype == kind
        for array, (shapes, kind) in zip(arrays, wanted, strict=True)
    )
