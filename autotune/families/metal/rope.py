"""Queries and keys normed and rotated in one launch, where MLX takes two or four."""

import mlx.core as mx

from autotune.backends import metal, sources
from autotune.backends.backend import Backend
from autotune.families.family import Family, Params, Plan
from autotune.ops.formats import DTYPES
from autotune.ops.problem import LARGEST_SIZE, cdiv
from autotune.ops.rope.operation import Operands, output_shapes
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
    kernel = metal.Kernel(
        name="autotune_rope",
        inputs=(*_ARRAYS, "tokens", "length", "offset_step"),
        outputs=("rotated_queries", "rotated_keys"),
        header=metal.declarations({"T": metal.TYPES[problem.dtype]}, constants)
        + sources.read(_SOURCES[0]),
        body=sources.read(_SOURCES[1]),
    )
    start = metal.launcher(backend, kernel, 32 * _SIMDGROUPS, DTYPES[problem.dtype])

    def run(operands: Operands) -> list[mx.array]:
        batch, length, _ = operands.queries.shape
        # With no norm, its two places hold arrays that the kernel never reads through them.
        arrays = [*operands.arrays, operands.queries, operands.keys][: len(_ARRAYS)]
        groups = cdiv(batch * length * (problem.heads + problem.kv_heads), _SIMDGROUPS)
        scalars = batch * length, length, operands.offsets.ndim
        return start([*arrays, *scalars], output_shapes(problem, operands), groups, 1)

    return run


FAMILY = Family(
    "metal_rope", frozenset(), {}, _why_unsupported, _plan, sources=_SOURCES, operation="rope"
)
