"""Searches attention on the tensor cores. A step splits its keys over the card, a prompt its rows.

`APPEND` also rotates the step's rows and appends them to the cache, in the same launch.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from math import log2

import mlx.core as mx

from autotune.backends import cuda, shared_buffer
from autotune.backends.backend import Backend
from autotune.families.cuda import attention_launch, launching
from autotune.families.cuda.attention_launch import Tiling, part_floats
from autotune.families.family import Family, Params, Plan
from autotune.ops.append.operands import Operands, attending, output_shapes
from autotune.ops.append.problem import Append
from autotune.ops.attention.problem import PROMPT, Attention
from autotune.ops.problem import cdiv

# Up to here a step waits on the host, for which a second launch costs more than it saves.
ONE_LAUNCH_KEYS = 4096
# The parameters that are compiled in. The others cost no compiling to try.
_BLOCKS = {
    "row_warps": (1, 2, 4, 8),
    "key_warps": (1, 2, 4, 8),
    "value_warps": (1, 2, 4),
    "warp_keys": (16, 32, 64),
    "stages": (1, 2, 3),
    "resident": (1, 2, 3),
}
_FIRST_GUESSES = 6
# `BATCH` in attention_parts.cuh. Only this many splits ever share out less than a tile each.
_JOINED_AT_ONCE = 8
# Keys and values of a tile: two such tiles keep a multiprocessor's loads in flight.
_TILE_ITEMS = 2**15
_SPLITS = (1, 4, 8, 16, 32, 64, 128)
# A multiprocessor keeps this much shared memory for each block's own use.
_RESERVED_BYTES = 1024


def why_unsupported(problem: Attention, backend: Backend) -> str | None:
    if reason := launching.card_unsupported(backend):
        return reason
    if problem.dtype == "float32":
        return "tensor cores would round float32 operands"
    if problem.head_size % 8 or problem.value_size % 8:
        return "it reads heads in runs of 8 elements"
    if problem.head_size > 576 or problem.value_size > 512:
        return "a tile of such wide heads does not fit in shared memory"
    if problem.value_size > 256 and problem.value_size % 32:
        return "two warps cannot share these values equally"
    return None


def _is_long(problem: Attention) -> bool:
    """Say whether the time goes on the keys, and not on starting the launch."""
    return problem.prompt or problem.keys > ONE_LAUNCH_KEYS


def why_illegal(problem: Attention, params: Params, backend: Backend) -> str | None:
    tiling, resident = Tiling(problem, params, backend), params["resident"]
    packed, splits = problem.heads_per_kv * problem.rows, params["splits"]
    if problem.prompt and splits > 1:
        return "a prompt's rows fill the card"
    if params["row_warps"] > 1 and tiling.rows >= 2 * packed:
        return "half of the warps would have no rows"
    columns = 16 * cdiv(problem.value_size, 16)
    if tiling.value_warps > 1 and (
        columns % (16 * tiling.value_warps) or columns < 96 * tiling.value_warps
    ):
        return "warps that share the columns each repeat the scores, and would save few registers"
    if tiling.rows < min(packed, 64, 16384 // columns) and _is_long(problem):
        return "a long cache would be read again for each block of rows"
    if tiling.threads < 128:
        return "too few threads to keep a multiprocessor's loads in flight"
    if problem.quantization and params["stages"] > 2:
        return "packed tiles wait in registers, so a third stage would lie idle"
    if params["passes"] > 1 and (problem.keys <= ONE_LAUNCH_KEYS or splits == 1):
        return "a second launch would cost more than it saves"
    if splits > _JOINED_AT_ONCE and splits * tiling.keys >= 2 * problem.keys:
        return "half of the splits would have no keys"
    teams = problem.kv_heads * tiling.teams(problem.rows)
    if splits > 1 and teams * splits >= 2 * resident * backend.device.cores:
        return "half as many splits would fill the card"
    shared = resident * (tiling.shared_bytes + _RESERVED_BYTES) - _RESERVED_BYTES
    return launching.block_illegal(backend, 1, tiling.threads, tiling.registers, shared, resident)


def first_guesses(problem: Attention, backend: Backend) -> Iterator[Params]:
    """Yield the likeliest block shapes, each with as many splits as fill the card."""
    long = _is_long(problem)
    blocks = (dict(zip(_BLOCKS, values, strict=True)) for values in product(*_BLOCKS.values()))
    legal = [
        b for b in blocks if not why_illegal(problem, {**b, "splits": 1, "passes": 1}, backend)
    ]
    for block in sorted(legal, key=partial(_doubt, problem, backend))[:_FIRST_GUESSES]:
        for splits in reversed(_SPLITS):
            point = {**block, "splits": splits, "passes": 1 + (long and splits > 1)}
            if (long or splits <= 16) and not why_illegal(problem, point, backend):
                yield point
                break


def _doubt(problem: Attention, backend: Backend, block: Params) -> float:
    """Score a block shape by its distance, in doublings, from 8 warps with 2 stages of large tiles.

    Fewer, larger blocks leave fewer parts to join. A short cache wants few rows in a block, so
    that it spreads over more multiprocessors.
    """
    tiling, resident = Tiling(problem, block, backend), block["resident"]
    long = _is_long(problem)
    rows = min(max(problem.heads_per_kv * problem.rows, 16), 128) if long else 16
    items = resident * tiling.keys * (problem.head_size + problem.value_size)
    weighted = (
        (4, tiling.rows / rows),
        (2, items / _TILE_ITEMS),
        (1, resident * tiling.threads / 256),
        (0.5 if problem.quantization else 2, block["stages"] / 2),
        (0.25, resident * block["value_warps"]),
    )
    # A prompt is bound by arithmetic, which wgmma does twice as fast.
    bonus = tiling.uses_wgmma * (5 if problem.prompt else 1)
    return sum(weight * abs(log2(ratio)) for weight, ratio in weighted) - bonus


def scratch_bytes(problem: Attention, params: Params) -> int:
    parts = problem.heads * problem.rows * params["splits"] if params["splits"] > 1 else 0
    return 4 * parts * part_floats(problem)


ATTENTION = Family(
    "cuda_attention",
    frozenset({"attention"}),
    {**_BLOCKS, "splits": _SPLITS, "passes": (1, 2)},
    why_unsupported,
    attention_launch.plan,
    why_illegal,
    first_guesses,
    scratch_bytes,
    attention_launch.SOURCES,
    operation="attention",
    features=frozenset({PROMPT}),
)


_APPEND_SOURCES = ("cuda/append.cu", attention_launch.SOURCES[1])


def _append_plan(problem: Append, params: Params, backend: Backend) -> Plan:
    tiling = attention_launch.Tiling(problem, params, backend)
    constants = {
        **attention_launch.constants(tiling),
        **launching.norm_constants(problem),
        "DIMS": problem.dims,
        "TRADITIONAL": problem.traditional,
        "GAIN_BITS": cuda.float_bits(problem.gain),
        "VALUE_EPSILON_BITS": cuda.float_bits(problem.value_norm or 0),
        "WITH_VALUE_NORM": problem.value_norm is not None,
    }
    kernel = cuda.build(backend, _APPEND_SOURCES[0], constants, tiling.threads, tiling.shared_bytes)
    size = attention_launch.sizer(tiling)

    def run(call: Operands) -> list[mx.array]:
        output_shape, page_shape = output_shapes(problem, call)
        plain = attending(problem, call, call.queries, call.keys, call.values, call.bounds)
        sizing = size(plain, output_shape)
        # `Order` in append.cu.
        order = sum((array.ndim == 3) << i for i, array in enumerate(call.arrays[:3]))
        offset_step = 0 if call.offsets is None else call.offsets.ndim
        projections, starts = zip(*map(shared_buffer.place, call.arrays[:3]), strict=True)
        inputs, dtypes = [*projections, *call.arrays[3:]], (call.queries.dtype,) * 2
        # The buffer starts with whichever the next launch reads: the output, or else the parts.
        own = sizing.shapes if sizing.joins else sizing.shapes[::-1]
        parts_at = shared_buffer.starts(own, dtypes)[1] * sizing.joins
        scalars = (*sizing.scalars, page_shape[2], order, offset_step, *starts, parts_at)
        shapes = [shared_buffer.buffer_shape(own, dtypes), page_shape]
        buffer, page = kernel(inputs, shapes, dtypes, scalars, sizing.blocks)
        return [sizing.join(shared_buffer.cut(buffer, own, dtypes)[0], buffer), page]

    return run


APPEND = replace(
    ATTENTION,
    name="cuda_append",
    plan=_append_plan,
    sources=_APPEND_SOURCES,
    operation="append",
    features=frozenset({"value_norm"}),
)
