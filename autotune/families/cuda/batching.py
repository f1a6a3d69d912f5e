"""What the CUDA families share whose grid has a layer for each weight of a batch."""

from dataclasses import replace

import mlx.core as mx

from autotune.backends import cuda
from autotune.backends.backend import Backend
from autotune.families.cuda import launching, streaming
from autotune.families.family import Plan
from autotune.ops.matmul.operands import Operands, output_shapes, row_count
from autotune.ops.matmul.problem import Matmul
from autotune.ops.problem import cdiv


def size_unsupported(problem: Matmul) -> str | None:
    if problem.batch > streaming.MOST_MATRICES or problem.batch * problem.m > 2**30:
        return f"it covers batches up to {streaming.MOST_MATRICES}, with 2^30 rows in all"
    return None


def why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.batch == 1:
        return "it serves a batch of weights"
    one = replace(problem, batch=1)
    return size_unsupported(problem) or launching.tensor_core_unsupported(one, backend)


def blocks(problem: Matmul, columns: int, tokens: int) -> int:
    """For one weight, if each takes so many output columns and tokens."""
    return cdiv(problem.n, columns) * cdiv(problem.m, tokens)


def plan(problem: Matmul, kernel: cuda.Kernel, columns: int, tokens: int) -> Plan:
    def run(operands: Operands) -> list[mx.array]:
        x, m = operands.x, row_count(problem, operands.x)
        grid = (blocks(problem.at(m), columns, tokens), problem.batch)
        return kernel(operands.arrays, output_shapes(problem, x), x.dtype, (m, problem.n), grid)

    return run
