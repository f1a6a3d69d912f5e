"""Joins an expert product, the tiling of one expert's product, and a kernel file into a plan."""

from dataclasses import replace

import mlx.core as mx

from autotune.backends import metal
from autotune.backends.backend import Backend
from autotune.families import segments
from autotune.families.family import Plan
from autotune.families.metal import constraints, launch
from autotune.ops.experts.operands import Operands, output_shape
from autotune.ops.experts.problem import CLAMPED, ExpertProduct
from autotune.ops.problem import cdiv

SEGMENTS = "metal/segments.metal"
# Every pipeline can have this many, whatever registers it needs.
_SEGMENT_SIMDGROUPS = 8
# The table's count and end, and room to be a `device` pointer.
_SPARE_ENTRIES = 4
_ANY_SPACE = ("indices", "scores")
_BODY = """
threadgroup float4 staging[autotune::STAGING_BYTES / 16];
autotune::compute_tiles(
    operands,
    {},
    (threadgroup float*)staging,
    threadgroup_position_in_grid,
    int(simdgroup_index_in_threadgroup % uint(autotune::SIMDGROUPS)),
    int(thread_index_in_simdgroup % 32u));
"""
_SEGMENT_BODY = """
threadgroup int values[autotune::THREADS];
autotune::cut_segments(indices, table, m, values, int(thread_index_in_threadgroup));
"""


def why_unsupported(problem: ExpertProduct) -> str | None:
    return constraints.standard_unsupported(problem.product(problem.choices))


def build(
    problem: ExpertProduct, tiling: launch.Tiling, backend: Backend, extras: tuple[str, ...]
) -> tuple[metal.Kernel, int]:
    """Build the kernel, and count its threadgroups in a layer. `extras` name its last inputs."""
    one = problem.product(1)
    constants = {
        "EXPERTS": problem.experts,
        "TOP_K": problem.combine,
        "CLAMPED": problem.activation == CLAMPED,
        "EXPERT_BIAS": problem.bias,
        "BIAS": problem.bias and not problem.combine,
        "RAGGED_ROWS": tiling.rows > 1,
    }
    tiling = replace(tiling, constants={**tiling.constants, **constants})
    inputs = list(launch.input_bindings(one))
    widths = [(str(problem.n), f"weights[{i}].width") for i in range(problem.stacks)]
    bindings = [*inputs, *widths, ("out", "weights[0].out")]
    body = launch.operand_lines(bindings) + _BODY.format(", ".join(extras))
    known, names = launch.declarations(one, tiling), [*dict(inputs), *extras]
    kernel = metal.build(
        backend, tiling.source, known, body, names, ["out"], tiling.threads, any_space=_ANY_SPACE
    )
    return kernel, cdiv(launch.column_tiles(one, tiling), tiling.tiles_per_group)


def grouped_plan(problem: ExpertProduct, tiling: launch.Tiling, backend: Backend) -> Plan:
    """One launch cuts the rows up by expert, and a second multiplies the pieces."""
    simdgroups = min(cdiv(problem.m, 32 * 32), _SEGMENT_SIMDGROUPS)
    constants = {"SIMDGROUPS": simdgroups, "HEIGHT": tiling.rows, "EXPERTS": problem.experts}
    constants["SPARE_ENTRIES"] = _SPARE_ENTRIES
    known, threads = metal.declarations({}, constants), 32 * simdgroups
    cut = metal.build(backend, SEGMENTS, known, _SEGMENT_BODY, ("indices", "m"), ["table"], threads)
    multiply, groups = build(problem, tiling, backend, ("table", "layers"))

    def run(operands: Operands) -> list[mx.array]:
        *factors, indices = operands.arrays
        m = indices.size
        table = cut([indices], [(m + _SPARE_ENTRIES, 2)], mx.uint32, (m,), (1, 1))
        layers, shape = segments.most(problem, m, tiling.rows), output_shape(problem, operands)
        return multiply(factors + table, [shape], operands.x.dtype, (layers,), (groups, layers))

    return run
