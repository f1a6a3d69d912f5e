"""Runs a rotation, a post-norm or a program over rows, in one launch where MLX takes several."""

import mlx.core as mx

from autotune.backends import cuda, shared_buffer
from autotune.backends.backend import Backend
from autotune.families import plans
from autotune.families.cuda import launching
from autotune.families.family import Family, Params, Plan
from autotune.ops.formats import DTYPES
from autotune.ops.post_norm.problem import PostNorm
from autotune.ops.problem import LARGEST_SIZE, cdiv
from autotune.ops.rope.problem import Rope
from autotune.ops.rowwise.operation import Operands, output_shape, row_count
from autotune.ops.rowwise.problem import MOST_STEPS, Rowwise, Step

_ROPE_SOURCE = "cuda/rope.cu"
# One for each of a multiprocessor's schedulers.
_ROPE_WARPS = 4


def _rope_unsupported(problem: Rope, backend: Backend) -> str | None:
    if 32 * (problem.tokens * (problem.heads + problem.kv_heads) + _ROPE_WARPS) > LARGEST_SIZE:
        return "MLX counts the grid's threads in 32 bits"
    return launching.card_unsupported(backend)


def _rope_plan(problem: Rope, params: Params, backend: Backend) -> Plan:
    sizes = ("heads", "kv_heads", "head_size", "dims", "traditional")
    constants = {
        **launching.element_constants(problem.dtype),
        **launching.norm_constants(problem),
        **{name.upper(): getattr(problem, name) for name in sizes},
        "WARPS": _ROPE_WARPS,
    }
    return plans.rope_plan(problem, cuda.build(backend, _ROPE_SOURCE, constants, 32 * _ROPE_WARPS))


ROPE = Family(
    "cuda_rope",
    frozenset(),
    {},
    _rope_unsupported,
    _rope_plan,
    sources=(_ROPE_SOURCE,),
    operation="rope",
)


_POST_NORM_SOURCE = "cuda/post_norm.cu"


def _post_norm_warps(problem: PostNorm) -> int:
    """Count the warps that give each thread four elements, up to the largest block."""
    return min(cdiv(problem.width, 128), 32)


def _post_norm_unsupported(problem: PostNorm, backend: Backend) -> str | None:
    threads = 32 * _post_norm_warps(problem)
    registers = 24 + 2 * cdiv(problem.width, threads)
    too_large = launching.block_illegal(backend, problem.tokens, threads, registers, 0)
    return launching.card_unsupported(backend) or too_large


def _post_norm_plan(problem: PostNorm, params: Params, backend: Backend) -> Plan:
    warps, width = _post_norm_warps(problem), problem.width
    constants = {
        **launching.element_constants(problem.dtype),
        **launching.norm_constants(problem),
        "COLUMNS": width,
        "WARPS": warps,
    }
    kernel = cuda.build(backend, _POST_NORM_SOURCE, constants, 32 * warps, 4 * warps)
    return plans.post_norm_plan(problem, kernel)


POST_NORM = Family(
    "cuda_post_norm",
    frozenset(),
    {},
    _post_norm_unsupported,
    _post_norm_plan,
    sources=(_POST_NORM_SOURCE,),
    operation="post_norm",
)


_ROWWISE_SOURCE = "cuda/rowwise.cu"


def _rowwise_unsupported(problem: Rowwise, backend: Backend) -> str | None:
    return launching.card_unsupported(backend) or plans.rowwise_unsupported(problem)


def _rowwise_plan(problem: Rowwise, params: Params, backend: Backend) -> Plan:
    reads, steps = problem.each_read, problem.each_step
    warps, each, across = plans.rowwise_layout(problem, 32)
    constants = launching.element_constants(problem.dtype)
    constants |= {"COLUMNS": problem.width, "WARPS": warps, "EACH": each}
    constants |= {"READS": len(reads), "STEPS": len(steps), "WIDE_RESULT": problem.result.wide}
    # The source names every step that a program could have.
    for i, step in enumerate(steps + [Step(0, 0)] * (MOST_STEPS - len(steps))):
        constants |= {f"STEP_{name.upper()}_{i}": n for name, n in step._asdict().items()}
    for i, read in enumerate(reads):
        constants |= {f"READ_{name.upper()}_{i}": n for name, n in read._asdict().items()}
    kernel = cuda.build(backend, _ROWWISE_SOURCE, constants, 32 * warps, 4 * warps * len(steps))
    dtype = DTYPES[problem.dtype_of(problem.result)]

    def run(operands: Operands) -> list[mx.array]:
        buffers, starts = zip(*map(shared_buffer.place, operands.inputs), strict=True)
        blocks = row_count(problem, operands), across
        return kernel(buffers, [output_shape(problem, operands)], dtype, starts, blocks)

    return run


ROWWISE = Family(
    "cuda_rowwise",
    frozenset(),
    {},
    _rowwise_unsupported,
    _rowwise_plan,
    sources=(_ROWWISE_SOURCE,),
    operation="rowwise",
)
