"""Decode attention that also rotates the step's rows and appends them, in the same launch."""

from dataclasses import replace

import mlx.core as mx

from autotune.backends.backend import Backend
from autotune.families.family import Params, Plan
from autotune.families.metal import attention, attention_launch, rope
from autotune.families.metal.attention_launch import Tiling, Variant
from autotune.ops.append.operands import Operands, attending, heads_first, output_shapes
from autotune.ops.append.problem import Append
from autotune.ops.formats import ITEM_BYTES

_SOURCES = ("metal/append.metal", *attention_launch.SOURCES[1:])


def why_illegal(problem: Append, params: Params, backend: Backend) -> str | None:
    new_keys_bytes = problem.row_range[1] * problem.head_size * ITEM_BYTES[problem.dtype]
    return attention.why_illegal(problem, params, backend, new_keys_bytes)


def plan(problem: Append, params: Params, backend: Backend) -> Plan:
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
    """With sinks and a norm, the kernel has all the 31 buffers that Metal allows."""
    arrays = ["new_keys", "new_values", "page"]
    arrays += ["offsets", "freqs"] if problem.dims else []
    arrays += ["query_norm", "key_norm"] if problem.norm else []
    rotation = rope.rotation_constants(
        problem.dims, problem.traditional, problem.norm, problem.gain
    )
    return Variant(
        _SOURCES[0],
        tuple(arrays),
        outputs=("new_page",),
        values={"page_rows": "page_shape[2]"},
        constants={**rotation, "MOST_ROWS": problem.row_range[1]},
    )


FAMILY = replace(
    attention.FAMILY,
    name="metal_append",
    plan=plan,
    why_illegal=why_illegal,
    sources=_SOURCES,
    operation="append",
)
