"""Runs a rotation, a post-norm or a program over rows, in one launch where MLX takes several."""

from collections.abc import Iterator

import mlx.core as mx

from autotune.backends import metal, sources
from autotune.backends.backend import Backend
from autotune.families import plans
from autotune.families.family import Family, Params, Plan
from autotune.ops.append.problem import Append
from autotune.ops.formats import DTYPES
from autotune.ops.post_norm.problem import PostNorm
from autotune.ops.problem import LARGEST_SIZE
from autotune.ops.rope.problem import Rope
from autotune.ops.rowwise.operation import Operands, output_shape, row_count
from autotune.ops.rowwise.problem import Rowwise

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


_ROWWISE_SOURCES = ("metal/rowwise.metal", "metal/rowwise_body.metal")


def _rowwise_unsupported(problem: Rowwise, backend: Backend) -> str | None:
    return plans.rowwise_unsupported(problem)


def _program_lines(problem: Rowwise) -> Iterator[str]:
    """Write the calls that end the kernel's body. They hold nothing but whole numbers."""
    reads, steps = problem.each_read, problem.each_step
    for i, (_, per_row, length, start, stride) in enumerate(reads):
        yield f"read_row<{per_row}, {length}, {start}, {stride}>(values[{i}], array{i}, place)"
    for i, (operator, wide, first, second, bits) in enumerate(steps, len(reads)):
        values = f"values[{i}], values[{first}], values[{second}]"
        yield f"run_step<{operator}, {wide}, {bits}u>({values}, shares[{i}], place)"
    yield f"write_row(values[{len(reads) + len(steps) - 1}], out, place)"


def _rowwise_plan(problem: Rowwise, params: Params, backend: Backend) -> Plan:
    simdgroups, each, across = plans.rowwise_layout(problem, _NORM_SIMDGROUPS)
    names = tuple(f"array{index}" for index in range(len(problem.each_read)))
    result = problem.dtype_of(problem.result)
    constants = {"WIDTH": problem.width, "SIMDGROUPS": simdgroups, "EACH": each}
    constants["VALUES"] = len(names) + len(problem.each_step)
    types = {"T": metal.TYPES[problem.dtype], "Result": metal.TYPES[result]}
    known, (file, start) = metal.declarations(types, constants), _ROWWISE_SOURCES
    body = sources.read(start) + "".join(f"autotune::{c};\n" for c in _program_lines(problem))
    kernel = metal.build(
        backend, file, known, body, names, ["out"], 32 * simdgroups, any_space=names
    )

    def run(operands: Operands) -> list[mx.array]:
        # MLX would pass an array with no dimensions by value.
        inputs = [array if array.ndim else array.reshape(1) for array in operands.inputs]
        grid = row_count(problem, operands), across
        return kernel(inputs, [output_shape(problem, operands)], DTYPES[result], (), grid)

    return run


ROWWISE = Family(
    "metal_rowwise",
    frozenset(),
    {},
    _rowwise_unsupported,
    _rowwise_plan,
    sources=_ROWWISE_SOURCES,
    operation="rowwise",
)
