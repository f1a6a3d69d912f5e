"""Holds what every back end shares of norms and rotations: a constant, and two launches."""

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
