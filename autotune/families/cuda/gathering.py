"""What the CUDA families of expert products share: refusals, constants, and the grouped launch."""

from collections.abc import Sequence

import mlx.core as mx

from autotune.backends import cuda, shared_buffer
from autotune.backends.backend import Backend
from autotune.families import segments
from autotune.families.cuda import launching
from autotune.families.family import Params, Plan
from autotune.ops.experts.operands import Operands, output_shape
from autotune.ops.experts.problem import CLAMPED, ExpertProduct
from autotune.ops.matmul.problem import Matmul
from autotune.ops.problem import LARGEST_SIZE, cdiv

SEGMENTS = "cuda/segments.cu"
_SEGMENT_THREADS = (32, 1024)


def why_unsupported(problem: ExpertProduct, backend: Backend) -> str | None:
    return launching.tensor_core_unsupported(problem.product(problem.choices), backend)


def build(
    problem: ExpertProduct, backend: Backend, file: str, params: Params, threads: int, shared: int
) -> cuda.Kernel:
    named = {**params, "clamped": problem.activation == CLAMPED}
    return launching.build(problem.product(1), backend, file, named, threads, shared)


def column_tiles(problem: ExpertProduct, rows: int) -> int:
    """Tiles of `rows` weight rows that cover one expert."""
    return cdiv(problem.stacks * problem.n, rows)


def routed_inputs(operands: Operands) -> tuple[list[mx.array], Sequence[int]]:
    """With a router's whole buffer for its indices and any scores, and the bytes they start at."""
    arrays, count = operands.arrays, 1 if operands.scores is None else 2
    buffers, starts = zip(*map(shared_buffer.place, arrays[-count:]), strict=True)
    return [*arrays[:-count], *buffers], starts


def grouped_unsupported(problem: ExpertProduct, backend: Backend) -> str | None:
    # If the promise is false, each row may be a tile of its own.
    if problem.m * column_tiles(problem, 16) > LARGEST_SIZE:
        return "it counts its tiles in 32 bits"
    return segments.why_unsupported(problem) or why_unsupported(problem, backend)


def grouped_plan(
    problem: ExpertProduct,
    params: Params,
    backend: Backend,
    multiply: cuda.Kernel,
    most_blocks: int,
) -> Plan:
    """One launch cuts the rows up by expert, and a second multiplies the pieces."""
    least, most = _SEGMENT_THREADS
    threads = min(max(least, cdiv(problem.m, 32)), most)
    # It multiplies nothing, so that one binary serves every format.
    named = {"threads": threads, "height": params["bm"]}
    cut = launching.build(Matmul(1, 1, 1), backend, SEGMENTS, named, threads, 4 * threads)
    across = column_tiles(problem, params["bn"])
    most_blocks = min(most_blocks, LARGEST_SIZE // multiply.threads)

    def run(operands: Operands) -> list[mx.array]:
        *factors, indices = operands.arrays
        m = indices.size
        table = cut([indices], [(m + 2, 2)], mx.uint32, (m, problem.experts), (1, 1))
        blocks = min(across * segments.most(problem, m, params["bm"]), most_blocks)
        sizes, shape = (m, *[problem.n] * problem.stacks), output_shape(problem, operands)
        return multiply(factors + table, [shape], operands.x.dtype, sizes, (blocks, 1))

    return run
