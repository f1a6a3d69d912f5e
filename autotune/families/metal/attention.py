"""Searches decode attention on simdgroup matrices, with the keys split over the chip.

`APPEND` also rotates the step's rows and appends them to the cache, in the same launch.
"""

from collections.abc import Iterator
from dataclasses import replace

import mlx.core as mx

from autotune.backends.backend import Backend
from autotune.families.family import Family, Params, Plan
from autotune.families.metal import attention_launch, constraints, rowwise
from autotune.families.metal.attention_launch import Tiling, Variant
from autotune.ops.append.operands import Operands, attending, heads_first, output_shapes
from autotune.ops.append.problem import Append
from autotune.ops.attention.problem import Attention
from autotune.ops.formats import ITEM_BYTES
from autotune.ops.problem import cdiv

# A chip's cores are seldom a power of two, and nor then are the splits that fill them evenly.
_SPLITS = (1, 4, 6, 8, 12, 16, 24, 32, 48, 64, 88, 96, 128)
# A kernel that needs many registers is allowed fewer threads than the chip's limit.
_MOST_THREADS = 512
# Simdgroups for each core that are enough to hide the latency of memory.
_SATURATING = 32
# For a chip that does not tell its cores.
_TYPICAL_CORES = 16


def why_unsupported(problem: Attention, backend: Backend) -> str | None:
    if problem.head_size % 8 or problem.value_size % 8:
        return "it reads heads in runs of 8 elements"
    if problem.head_size > 576 or problem.value_size > 512:
        return "the queries of such wide heads do not fit in threadgroup memory"
    return None


def why_illegal(
    problem: Attention, params: Params, backend: Backend, more_bytes: int = 0
) -> str | None:
    """Say why a point is illegal, if the kernel needs `more_bytes` of threadgroup memory too."""
    tiling, splits = Tiling(problem, params), params["splits"]
    if constraints.oversized(tiling.rows, problem.heads_per_kv * problem.rows, 8):
        return "half of the tile's rows would be empty"
    if tiling.simdgroups * params["chunks"] * 32 >= 2 * max(problem.value_size, 32):
        return "half of the simdgroup's columns would be empty"
    if not tiling.rows <= tiling.threads <= _MOST_THREADS:
        return f"{tiling.threads} threads are too few for the rows, or too many for a group"
    if (needed := tiling.shared_bytes + more_bytes) > backend.limits.shared_bytes:
        return f"it needs {needed} bytes of threadgroup memory, over the limit"
    if splits > 1 and splits * tiling.keys > problem.keys:
        return "some splits would have no keys"
    return constraints.register_illegal(tiling.registers)


def first_guesses(problem: Attention, backend: Backend) -> Iterator[Params]:
    """Yield the tallest tiles, which read the cache least, with splits that fill the chip."""
    wanted = _SATURATING * (backend.device.cores or _TYPICAL_CORES)
    # A thread sums a column of each chunk, and every pipeline can have 256 threads.
    chunks = cdiv(problem.value_size, 256)
    for row_tiles in (8, 4, 2, 1):
        for key_tiles in (2, 1, 4):
            point = {"row_tiles": row_tiles, "key_tiles": key_tiles, "chunks": chunks}
            tiling = Tiling(problem, point)
            busy = tiling.teams(1, problem.rows) * tiling.simdgroups
            points = ({**point, "splits": splits} for splits in _SPLITS)
            legal = [p for p in points if not why_illegal(problem, p, backend)]
            yield from [p for p in legal if p["splits"] * busy >= wanted][:1] or legal[-1:]


def scratch_bytes(problem: Attention, params: Params) -> int:
    parts = params["splits"] if params["splits"] > 1 else 0
    return 4 * parts * problem.heads * problem.rows * (problem.value_size + 2)


ATTENTION = Family(
    "metal_attention",
    frozenset({"attention"}),
    {"row_tiles": (1, 2, 4, 8), "key_tiles": (1, 2, 4), "chunks": (1, 2), "splits": _SPLITS},
    why_unsupported,
    attention_launch.plan,
    why_illegal,
    first_guesses,
    scratch_bytes,
    attention_launch.SOURCES,
    operation="attention",
)


_APPEND_SOURCES = ("metal/append.metal", *attention_launch.SOURCES[1:])


def _append_illegal(problem: Append, params: Params, backend: Backend) -> str | None:
    new_keys_bytes = problem.row_range[1] * problem.head_size * ITEM_BYTES[problem.dtype]
    return why_illegal(problem, params, backend, new_keys_bytes)


def _append_plan(problem: Append, params: Params, backend: Backend) -> Plan:
    attend = attention_launch.attender(Tiling(problem, params), _variant(problem), backend)

    def run(call: Operands) -> list[mx.array]:
        queries = heads_first(call.queries, problem.head_size)
        new_keys = heads_first(call.new_keys, problem.head_size)
        arrays = [new_keys, heads_first(call.new_values, problem.value_size), call.page]
        if call.offsets is not None:
            arrays.append(mx.broadcast_to(call.offsets, queries.shape[:1]))
        arrays += [a[None] for a in (call.freqs, call.query_norm, call.key_norm) if a is not None]
        plain = attending(problem, call, queries, call.keys, call.values, call.bounds)
        return attend(plain, output_shapes(problem, call), arrays)

    return run


def _variant(problem: Append) -> Variant:
    """Describe append.metal. With sinks and a norm, it has all the 31 buffers that Metal allows."""
    arrays = ["new_keys", "new_values", "page"]
    arrays += ["offsets", "freqs"] if problem.dims else []
    arrays += ["query_norm", "key_norm"] if problem.norm else []
    rotation = rowwise.rotation_constants(problem, problem.gain)
    return Variant(
        _APPEND_SOURCES[0],
        tuple(arrays),
        outputs=("new_page",),
        values={"page_rows": "page_shape[2]"},
        constants={**rotation, "MOST_ROWS": problem.row_range[1]},
    )


APPEND = replace(
    ATTENTION,
    name="metal_append",
    plan=_append_plan,
    why_illegal=_append_illegal,
    sources=_APPEND_SOURCES,
    operation="append",
)
