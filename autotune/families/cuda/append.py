"""Decode attention that also rotates the step's rows and appends them, in the same launch."""

from dataclasses import replace

import mlx.core as mx

from autotune.backends import cuda, shared_buffer
from autotune.backends.backend import Backend
from autotune.families.cuda import attention, attention_launch, launching
from autotune.families.family import Params, Plan
from autotune.ops.append.operands import Operands, attending, output_shapes
from autotune.ops.append.problem import Append

_SOURCES = ("cuda/append.cu", attention_launch.SOURCES[1])


def plan(problem: Append, params: Params, backend: Backend) -> Plan:
    tiling = attention_launch.Tiling(problem, params, backend)
    constants = {
        **attention_launch.constants(tiling),
        **launching.norm_constants(problem.norm),
        "DIMS": problem.dims,
        "TRADITIONAL": problem.traditional,
        "GAIN_BITS": cuda.float_bits(problem.gain),
    }
    kernel = cuda.build(backend, _SOURCES[0], constants, tiling.threads, tiling.shared_bytes)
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


FAMILY = replace(
    attention.FAMILY, name="cuda_append", plan=plan, sources=_SOURCES, operation="append"
)
