"""Rotates queries and keys, or adds a norm to a residual, in one launch where MLX takes several."""

from autotune.backends import metal, sources
from autotune.backends.backend import Backend
from autotune.families import plans
from autotune.families.family import Family, Params, Plan
from autotune.ops.append.problem import Append
from autotune.ops.post_norm.problem import PostNorm
from autotune.ops.problem import LARGEST_SIZE
from autotune.ops.rope.problem import Rope

_ROPE_SOURCES = ("metal/rope.metal", "metal/rope_body.metal")
_ROPE_SIMDGROUPS = 4
_ARRAYS = ("queries", "keys", "offsets", "freqs", "query_norm", "key_norm")


def _rope_unsupported(problem: Rope, backend: Backend) -> str | None:
    if problem.tokens * (problem.heads + problem.kv_heads) + _ROPE_SIMDGROUPS > LARGEST_SIZE:
        return "it counts heads in 32 bits"
    return None


def rotation_constants(problem: Rope | Append, gain: float = 1.0) -> dict[str, float]:
    """Return the constants that kernels/metal/rotation.h needs, beside the size of a head."""
    turning = {"DIMS": problem.dims, "TRADITIONAL": problem.traditional, "GAIN": gain}
    norm = {"NORM": bool(problem.norm), "EPSILON": problem.norm or 0.0}
    return {**turning, **norm, **plans.offset_constants(problem)}


def _rope_plan(problem: Rope, params: Params, backend: Backend) -> Plan:
    sizes = ("heads", "kv_heads", "head_size")
    constants = {name.upper(): getattr(problem, name) for name in sizes}
    constants["SIMDGROUPS"] = _ROPE_SIMDGROUPS
    constants |= rotation_constants(problem)
    known = metal.declarations({"T": metal.TYPES[problem.dtype]}, constants)
    body, outputs = sources.read(_ROPE_SOURCES[1]), ("rotated_queries", "rotated_keys")
    inputs = (*_ARRAYS, "tokens", "length", "offset_step")
    kernel = metal.build(
        backend, _ROPE_SOURCES[0], known, body, inputs, outputs, 32 * _ROPE_SIMDGROUPS
    )
    return plans.rope_plan(problem, kernel, unused_inputs=0 if problem.norm else 2)


ROPE = Family(
    "metal_rope",
    frozenset(),
    {},
    _rope_unsupported,
    _rope_plan,
    sources=_ROPE_SOURCES,
    operation="rope",
)


_NORM_SOURCES = ("metal/post_norm.metal", "metal/post_norm_body.metal")
# Every Apple GPU runs a threadgroup of 256 threads, whatever its registers.
_NORM_SIMDGROUPS = 8


def _post_norm_unsupported(problem: PostNorm, backend: Backend) -> str | None:
    return "it counts columns in 32 bits" if problem.width > LARGEST_SIZE // 2 else None


def _post_norm_plan(problem: PostNorm, params: Params, backend: Backend) -> Plan:
    constants = {"WIDTH": problem.width, "SIMDGROUPS": _NORM_SIMDGROUPS, "EPSILON": problem.norm}
    constants |= plans.offset_constants(problem)
    known = metal.declarations({"T": metal.TYPES[problem.dtype]}, constants)
    file, body, threads = _NORM_SOURCES[0], sources.read(_NORM_SOURCES[1]), 32 * _NORM_SIMDGROUPS
    kernel = metal.build(backend, file, known, body, ("x", "weight", "residual"), ["out"], threads)
    return plans.post_norm_plan(problem, kernel)


POST_NORM = Family(
    "metal_post_norm",
    frozenset(),
    {},
    _post_norm_unsupported,
    _post_norm_plan,
    sources=_NORM_SOURCES,
    operation="post_norm",
)
