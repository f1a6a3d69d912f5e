"""A norm and the addition of its result in one launch, where MLX takes two."""

from autotune.backends import metal, sources
from autotune.backends.backend import Backend
from autotune.families import rowwise
from autotune.families.family import Family, Params, Plan
from autotune.ops.post_norm.problem import PostNorm
from autotune.ops.problem import LARGEST_SIZE

_SOURCES = ("metal/post_norm.metal", "metal/post_norm_body.metal")
# Every Apple GPU runs a threadgroup of 256 threads, whatever its registers.
_SIMDGROUPS = 8


def _why_unsupported(problem: PostNorm, backend: Backend) -> str | None:
    return "it counts columns in 32 bits" if problem.width > LARGEST_SIZE // 2 else None


def _plan(problem: PostNorm, params: Params, backend: Backend) -> Plan:
    constants = {"WIDTH": problem.width, "SIMDGROUPS": _SIMDGROUPS, "EPSILON": problem.norm}
    known = metal.declarations({"T": metal.TYPES[problem.dtype]}, constants)
    file, body, threads = _SOURCES[0], sources.read(_SOURCES[1]), 32 * _SIMDGROUPS
    kernel = metal.build(backend, file, known, body, ("x", "weight", "residual"), ["out"], threads)
    return rowwise.post_norm_plan(problem, kernel)


FAMILY = Family(
    "metal_post_norm",
    frozenset(),
    {},
    _why_unsupported,
    _plan,
    sources=_SOURCES,
    operation="post_norm",
)
