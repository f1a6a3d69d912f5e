"""Queries and keys normed and rotated in one launch, where MLX takes two or four."""

from autotune.backends import cuda
from autotune.backends.backend import Backend
from autotune.families import rowwise
from autotune.families.cuda import launching
from autotune.families.family import Family, Params, Plan
from autotune.ops.problem import LARGEST_SIZE
from autotune.ops.rope.problem import Rope

_SOURCE = "cuda/rope.cu"
# One for each of a multiprocessor's schedulers.
_WARPS = 4


def why_unsupported(problem: Rope, backend: Backend) -> str | None:
    if 32 * (problem.tokens * (problem.heads + problem.kv_heads) + _WARPS) > LARGEST_SIZE:
        return "MLX counts the grid's threads in 32 bits"
    return launching.card_unsupported(backend)


def plan(problem: Rope, params: Params, backend: Backend) -> Plan:
    sizes = ("heads", "kv_heads", "head_size", "dims", "traditional")
    constants = {
        **launching.element_constants(problem.dtype),
        **launching.norm_constants(problem.norm),
        **{name.upper(): getattr(problem, name) for name in sizes},
        "WARPS": _WARPS,
    }
    return rowwise.rope_plan(problem, cuda.build(backend, _SOURCE, constants, 32 * _WARPS))


FAMILY = Family(
    "cuda_rope", frozenset(), {}, why_unsupported, plan, sources=(_SOURCE,), operation="rope"
)
