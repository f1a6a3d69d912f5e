"""Queries and keys normed and rotated in one launch, where MLX takes two or four."""

from autotune.backends import metal, sources
from autotune.backends.backend import Backend
from autotune.families import rowwise
from autotune.families.family import Family, Params, Plan
from autotune.ops.problem import LARGEST_SIZE
from autotune.ops.rope.problem import Rope

_SOURCES = ("metal/rope.metal", "metal/rope_body.metal")
_SIMDGROUPS = 4
_ARRAYS = ("queries", "keys", "offsets", "freqs", "query_norm", "key_norm")


def _why_unsupported(problem: Rope, backend: Backend) -> str | None:
    if problem.tokens * (problem.heads + problem.kv_heads) + _SIMDGROUPS > LARGEST_SIZE:
        return "it counts heads in 32 bits"
    return None


def rotation_constants(
    dims: int, traditional: bool, norm: float | None, gain: float = 1.0
) -> dict[str, float]:
    """What kernels/metal/rotation.h expects before it, beside the size of a head."""
    turning = {"DIMS": dims, "TRADITIONAL": traditional, "GAIN": gain}
    return {**turning, "NORM": bool(norm), "EPSILON": norm or 0.0}


def _plan(problem: Rope, params: Params, backend: Backend) -> Plan:
    sizes = ("heads", "kv_heads", "head_size")
    constants = {name.upper(): getattr(problem, name) for name in sizes}
    constants["SIMDGROUPS"] = _SIMDGROUPS
    constants |= rotation_constants(problem.dims, problem.traditional, problem.norm)
    known = metal.declarations({"T": metal.TYPES[problem.dtype]}, constants)
    body, outputs = sources.read(_SOURCES[1]), ("rotated_queries", "rotated_keys")
    inputs = (*_ARRAYS, "tokens", "length", "offset_step")
    kernel = metal.build(backend, _SOURCES[0], known, body, inputs, outputs, 32 * _SIMDGROUPS)
    return rowwise.rope_plan(problem, kernel, unused_inputs=0 if problem.norm else 2)


FAMILY = Family(
    "metal_rope", frozenset(), {}, _why_unsupported, _plan, sources=_SOURCES, operation="rope"
)
