"""Joins a problem, a tiling and a file of kernels/metal into a plan.

A kernel's text is a block of constants and then its source file. All but M is a constant, and so
is M up to 16, where a range holds one value.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from math import gcd
from pathlib import Path
from typing import Any

import mlx.core as mx

from autotune.backends import metal, sources
from autotune.backends.backend import Backend, Shape
from autotune.errors import AutotuneError
from autotune.families.family import Family, Params, Plan
from autotune.ops.formats import DTYPES, ITEM_BYTES
from autotune.ops.matmul.operands import Operands, row_shape
from autotune.ops.matmul.problem import FEATURES, GATES, Matmul
from autotune.ops.problem import cdiv

BODY = "metal/body.metal"
PARTIALS = "metal/split_k_reduce.metal"
WIDEST_LOAD_BYTES = 16
# What epilogue.h gives every kernel.
ACTIVATIONS = FEATURES - {"norm"}

# A kernel parameter's name, and the field of `Operands` in kernels/metal/tile.h that it fills.
Binding = tuple[str, str]


@dataclass(frozen=True, slots=True)
class Tiling:
    """How a kernel divides the output.

    Attributes:
        rows, columns: One tile.
        tiles_per_group: How many tiles one threadgroup makes.
        band: How many tiles down run before the next across.
        partitions: Into how many parts K is cut. With more than one, a second launch adds them.
        staging_bytes: The threadgroup memory that the kernel is given.
        staged_as_float: Whether panels hold float32 whatever the operands' type.
        constants: The kernel's own parameters.
        borrowed: Source that is compiled before ours.
    """

    source: str
    rows: int
    columns: int
    simdgroups: int
    tiles_per_group: int = 1
    band: int = 1
    partitions: int = 1
    staging_bytes: int = 0
    staged_as_float: bool = False
    constants: Mapping[str, int] = field(default_factory=dict)
    borrowed: str = ""


def x_along_k(problem: Matmul) -> bool:
    """Whether K is the contiguous axis of x. A vector is stored alike either way."""
    return problem.layout[0] == "n" or problem.m == 1


def weight_along_k(problem: Matmul) -> bool:
    return problem.layout[1] == "t" or problem.n == 1


def parts(problem: Matmul) -> int:
    """How many weights each tile multiplies."""
    return 2 if problem.gated else 1


def share_bytes(problem: Matmul, simdgroups: int, rows: int, columns: int) -> int:
    """The threadgroup memory in which split_k.h adds up each simdgroup's sums, and its squares."""
    return 4 * simdgroups * rows * (parts(problem) * columns + (problem.norm is not None))


def template(
    files: tuple[str, ...],
    plan: Callable[[Matmul, Params, Backend], Plan],
    why_illegal: Callable[[Matmul, Params, Backend], str | None],
    **others: Any,
) -> partial[Family]:
    """Makes families of one kernel, each from its name, regions, space, refusal and seeds."""
    others = {"features": ACTIVATIONS, **others}
    return partial(
        Family,
        plan=plan,
        why_illegal=why_illegal,
        sources=(*files, BODY),
        operation="matmul",
        **others,
    )


def plan(problem: Matmul, tiling: Tiling, backend: Backend) -> Plan:
    """One launch, or for a partitioned K one that makes partial sums and one that adds them."""
    inputs, outputs = list(input_bindings(problem)), list(_outputs(problem))
    dtype, widths = DTYPES[problem.dtype], problem.output_widths
    least, most = problem.size_range
    row_elements = problem.batch * problem.k

    def rows_of(x: mx.array) -> int:
        m = x.size // row_elements
        if not least <= m <= most:
            raise AutotuneError(f"a kernel for M of {least} to {most} was given M={m}")
        return m

    def shapes_of(x: mx.array) -> list[Shape]:
        leading = row_shape(problem, x)
        return [(*leading, width) for width in widths]

    if tiling.partitions == 1:
        multiply = _launch(problem, tiling, backend, inputs, outputs, dtype)

        def whole(operands: Operands) -> list[mx.array]:
            return multiply(operands.arrays, shapes_of(operands.x), rows_of(operands.x))

        return whole

    partials, out_partials = [("partials", "partials")], [("out_partials", "out_partials")]
    addends = [i for i, (_, slot) in enumerate(inputs) if slot.endswith(("bias", "residual"))]
    summing = Tiling(PARTIALS, 4, 32, simdgroups=4, constants={"SUMMANDS": tiling.partitions})
    multiply = _launch(problem, tiling, backend, inputs, out_partials, mx.float32)
    add = _launch(
        problem, summing, backend, partials + [inputs[i] for i in addends], outputs, dtype
    )

    def partitioned(operands: Operands) -> list[mx.array]:
        arrays, m = operands.arrays, rows_of(operands.x)
        sums = multiply(arrays, [(tiling.partitions, problem.batch, m, problem.n)], m)
        return add(sums + [arrays[i] for i in addends], shapes_of(operands.x), m)

    return partitioned


def _launch(
    problem: Matmul,
    tiling: Tiling,
    backend: Backend,
    inputs: list[Binding],
    outputs: list[Binding],
    dtype: mx.Dtype,
) -> Callable[[list[mx.array], list[Shape], int], list[mx.array]]:
    exact = _exact(problem)
    inputs = inputs if exact else [*inputs, ("m", "m")]
    kernel = metal.Kernel(
        name=f"autotune_{Path(tiling.source).stem}",
        inputs=tuple(name for name, _ in inputs),
        outputs=tuple(name for name, _ in outputs),
        header=tiling.borrowed + declarations(problem, tiling) + sources.read(tiling.source),
        body=_body(problem, inputs + outputs),
    )
    launch = metal.launcher(backend, kernel, 32 * tiling.simdgroups, dtype)
    band_rows, band_tiles = tiling.band * tiling.rows, tiling.band * column_tiles(problem, tiling)
    per_group, layers = tiling.tiles_per_group, problem.batch * tiling.partitions

    def run(arrays: list[mx.array], shapes: list[Shape], m: int) -> list[mx.array]:
        groups = cdiv(cdiv(m, band_rows) * band_tiles, per_group)
        return launch(arrays if exact else [*arrays, m], shapes, groups, layers)

    return run


def _exact(problem: Matmul) -> bool:
    return problem.size_range[0] == problem.size_range[1]


def column_tiles(problem: Matmul, tiling: Tiling) -> int:
    widths = problem.widths[:1] if problem.gated else problem.widths
    return sum(cdiv(width, tiling.columns) for width in widths)


def input_bindings(problem: Matmul) -> Iterator[Binding]:
    """In the order of `Operands.arrays`."""
    packing = problem.quantization
    present = {
        "values": True,
        "scales": packing,
        "biases": packing and packing.affine,
        "bias": problem.epilogue.bias,
        "low": problem.extended,
    }
    yield "x", "x"
    for i in range(len(problem.widths)):
        yield from ((f"{name}{i}", f"weights[{i}].{name}") for name in present if present[name])
    if problem.epilogue.residual:
        yield "residual", "residual"
    if problem.extended:
        yield "x_low", "x_low"
    if problem.norm:
        yield "norm_weight", "norm_weight"


def _outputs(problem: Matmul) -> Iterator[Binding]:
    for i in range(1 if problem.gated else len(problem.widths)):
        yield f"out{i}", f"weights[{i}].out"
    if problem.extended:
        yield "out_low", "out_low"


def _body(problem: Matmul, bindings: list[Binding]) -> str:
    known = [(str(width), f"weights[{i}].width") for i, width in enumerate(problem.widths)]
    if _exact(problem):
        known.append((str(problem.m), "m"))
    lines = [f"operands.{slot} = {value};\n" for value, slot in bindings + known]
    return "".join(["autotune::Operands operands = {};\n", *lines, sources.read(BODY)])


def declarations(problem: Matmul, tiling: Tiling) -> str:
    """The types and constants that every file of kernels/metal expects before it."""
    packing = problem.quantization
    types = {
        "T": metal.TYPES[problem.dtype],
        "Stored": "uint" if packing else "T",
        "Scale": "uint8_t" if packing and not packing.affine else "T",
        "Staged": "float" if tiling.staged_as_float else "T",
    }
    block = metal.declarations(types, {**_constants(problem, tiling), **tiling.constants})
    return f"#define AUTOTUNE_PACKED {int(bool(packing))}\n{block}"


def _constants(problem: Matmul, tiling: Tiling) -> dict[str, float]:
    widest = WIDEST_LOAD_BYTES // ITEM_BYTES[problem.dtype]
    packing, activation = problem.quantization, problem.epilogue.activation or ""
    activation = GATES.get(activation, activation)
    constants: dict[str, float] = {
        "N": problem.n,
        "K": problem.k,
        "BATCH": problem.batch,
        "WEIGHTS": len(problem.widths),
        "X_ALONG_K": x_along_k(problem),
        "W_ALONG_K": weight_along_k(problem),
        # A load must divide the pitch, or later lines would be misaligned. M is checked when run.
        "X_WIDEST": gcd(problem.k, widest) if x_along_k(problem) else widest,
        "W_WIDEST": gcd(problem.k if weight_along_k(problem) else problem.n, widest),
        "AFFINE": packing is not None and packing.affine,
        "BIAS": problem.epilogue.bias,
        "RESIDUAL": problem.epilogue.residual,
        **{name.upper(): activation == name for name in ("relu", "gelu", "gelu_tanh", "silu")},
        "GATED": problem.gated,
        "CLAMPED": False,
        "NORM": problem.norm is not None,
        "EPSILON": problem.norm or 0.0,
        "TILE_ROWS": tiling.rows,
        "TILE_COLUMNS": tiling.columns,
        "RAGGED_ROWS": not _exact(problem) or problem.m % tiling.rows != 0,
        "RAGGED_COLUMNS": any(width % tiling.columns for width in problem.widths),
        "COLUMN_TILES": column_tiles(problem, tiling),
        "BAND": tiling.band,
        "PARTITIONS": tiling.partitions,
        "SIMDGROUPS": tiling.simdgroups,
        # Declared as float4s, of which there must be one even if the kernel uses none.
        "STAGING_BYTES": 16 * max(1, cdiv(tiling.staging_bytes, 16)),
    }
    if packing:
        constants |= {"BITS": packing.bits, "GROUP": packing.group_size}
    return constants
