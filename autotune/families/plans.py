"""Holds what every back end shares of norms, rotations and programs over rows."""

import mlx.core as mx

from autotune.backends import sources
from autotune.backends.launch import Kernel
from autotune.families.family import Plan
from autotune.ops.norm import Normed
from autotune.ops.post_norm.operation import Operands as NormOperands
from autotune.ops.post_norm.problem import PostNorm
from autotune.ops.problem import cdiv
from autotune.ops.rope.operation import Operands as RopeOperands
from autotune.ops.rope.operation import output_shapes
from autotune.ops.rope.problem import Rope
from autotune.ops.rowwise.problem import Rowwise


def offset_constants(problem: Normed) -> dict[str, bool]:
    """Give the constant that makes a kernel add 1 to its norm's weight, if the problem does."""
    return {sources.UNIT_OFFSET: True} if problem.unit_offset else {}


def post_norm_plan(problem: PostNorm, kernel: Kernel) -> Plan:
    """Give each row a group of threads."""

    def run(operands: NormOperands) -> list[mx.array]:
        x = operands.x
        return kernel(operands.arrays, [x.shape], x.dtype, (), (x.size // problem.width, 1))

    return run


def rope_plan(problem: Rope, kernel: Kernel, unused_inputs: int = 0) -> Plan:
    """Give each head 32 threads. The kernel's last `unused_inputs` get arrays that it ignores."""

    def run(operands: RopeOperands) -> list[mx.array]:
        batch, length, _ = operands.queries.shape
        groups = cdiv(batch * length * (problem.heads + problem.kv_heads), kernel.threads // 32)
        arrays, shapes = operands.arrays, output_shapes(problem, operands)
        inputs, scalars = arrays + arrays[:unused_inputs], (batch * length, length)
        return kernel(
            inputs, shapes, arrays[0].dtype, (*scalars, operands.offsets.ndim), (groups, 1)
        )

    return run


# A thread holds its share of every array's row in registers.
_WIDEST_NORM = 8192


def rowwise_unsupported(problem: Rowwise) -> str | None:
    if problem.tokens > problem.few_tokens:
        return f"it covers up to {problem.few_tokens} such rows"
    if problem.has_norm and problem.width > _WIDEST_NORM:
        return f"it covers norms of up to {_WIDEST_NORM} elements"
    return None


def rowwise_layout(problem: Rowwise, most_warps: int) -> tuple[int, int, int]:
    """Count a group's warps of 32 threads, each thread's columns, and the groups for one row."""
    # A norm needs its row in one group. Otherwise short pieces spread it over the device.
    span = problem.width if problem.has_norm else min(problem.width, 512)
    warps = min(cdiv(span, 64), most_warps)
    each = cdiv(span, 32 * warps)
    return warps, each, cdiv(problem.width, 32 * warps * each)
