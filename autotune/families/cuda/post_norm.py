"""A norm and the addition of its result in one launch, where MLX takes two."""

from autotune.backends import cuda
from autotune.backends.backend import Backend
from autotune.families import rowwise
from autotune.families.cuda import launching
from autotune.families.family import Family, Params, Plan
from autotune.ops.post_norm.problem import PostNorm
from autotune.ops.problem import cdiv

_SOURCE = "cuda/post_norm.cu"


def _warps(problem: PostNorm) -> int:
    """With four elements a thread, up to the largest block."""
    return min(cdiv(problem.width, 128), 32)


def why_unsupported(problem: PostNorm, backend: Backend) -> str | None:
    threads = 32 * _warps(problem)
    registers = 24 + 2 * cdiv(problem.width, threads)
    too_large = launching.block_illegal(backend, problem.tokens, threads, registers, 0)
    return launching.card_unsupported(backend) or too_large


def plan(problem: PostNorm, params: Params, backend: Backend) -> Plan:
    warps, width = _warps(problem), problem.width
    constants = {
        **launching.element_constants(problem.dtype),
        **launching.norm_constants(problem.norm),
        "COLUMNS": width,
        "WARPS": warps,
    }
    kernel = cuda.build(backend, _SOURCE, constants, 32 * warps, 4 * warps)
    return rowwise.post_norm_plan(problem, kernel)


FAMILY = Family(
    "cuda_post_norm",
    frozenset(),
    {},
    why_unsupported,
    plan,
    sources=(_SOURCE,),
    operation="post_norm",
)
