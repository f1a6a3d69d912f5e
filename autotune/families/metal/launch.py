"""Joins a problem, a tiling and a file of kernels/metal into a plan.

A kernel's text is a block of constants and then its source file. All but M is a constant, and so
is M up to 16, where a range holds one value.
"""

from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from math import gcd
from typing import Any

import mlx.core as mx

from autotune.backends import metal, sources
from autotune.backends.backend import Backend, Shape
from autotune.errors import AutotuneError
from autotune.families import plans
from autotune.families.family import Family, Params, Plan
from autotune.ops.formats import DTYPES, ITEM_BYTES
from autotune.ops.matmul.operands import Operands, row_shape
from autotune.ops.matmul.problem import FEATURES, GLU_GATES, Matmul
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

    @property
    def threads(self) -> int:
        return 32 * self.simdgroups


def x_along_k(problem: Matmul) -> bool:
    """Tell whether K is the contiguous axis of x. A vector is stored alike either way."""
    return problem.layout[0] == "n" or problem.m == 1


def weight_along_k(problem: Matmul) -> bool:
    return problem.layout[1] == "t" or problem.n == 1


def parts(problem: Matmul) -> int:
    """Count the weights that each tile multiplies."""
    return 2 if problem.gated else 1


def share_bytes(problem: Matmul, simdgroups: int, rows: int, columns: int) -> int:
    """Count the threadgroup bytes in which split_k.h adds up each simdgroup's sums and squares."""
    return 4 * simdgroups * rows * (parts(problem) * columns + (problem.norm is not None))


def template(
    tiling_of: Callable[[Matmul, Params], Tiling],
    why_illegal: Callable[[Matmul, Params, Backend], str | None],
    *files: str,
    features: frozenset[str] = ACTIVATIONS,
) -> Callable[..., Family]:
    """Return a function that declares families of one kernel, each with its own space."""

    def family(name: str, regions: Set[str], space: Any, unsupported: Any, guesses: Any) -> Family:
        functions = unsupported, _Planner(tiling_of), why_illegal, guesses, _scratch_bytes
        kind: dict[str, Any] = {"operation": "matmul", "features": features}
        return Family(name, frozenset(regions), space, *functions, (*files, BODY), **kind)

    return family


@dataclass(frozen=True, slots=True)
class _Planner:
    """A family's `plan`, made from its tiling function. Unlike a closure, it can be pickled."""

    tiling_of: Callable[[Matmul, Params], Tiling]

    def __call__(self, problem: Matmul, params: Params, backend: Backend) -> Plan:
        return _plan(problem, self.tiling_of(problem, params), backend)


def _scratch_bytes(problem: Matmul, params: Params) -> int:
    partitions = params.get("partitions", 1)
    return 4 * partitions * problem.batch * problem.m * problem.n if partitions > 1 else 0


def _plan(problem: Matmul, tiling: Tiling, backend: Backend) -> Plan:
    """Plan one launch. With a partitioned K it makes partial sums, and a second adds them."""
    inputs, outputs = list(input_bindings(problem)), list(_outputs(problem))
    dtype, widths = DTYPES[problem.dtype], problem.output_widths
    (least, most), row_elements = problem.size_range, problem.batch * problem.k
    add = None
    if tiling.partitions > 1:
        addends = [i for i, (_, slot) in enumerate(inputs) if slot.endswith(("bias", "residual"))]
        summands = [("partials", "partials"), *(inputs[i] for i in addends)]
        summing = Tiling(PARTIALS, 4, 32, simdgroups=4, constants={"SUMMANDS": tiling.partitions})
        add, add_grid = _kernel(problem, summing, backend, summands, outputs)
        outputs = [("out_partials", "out_partials")]
    multiply, grid_for = _kernel(problem, tiling, backend, inputs, outputs)

    sizes: dict[Shape, tuple[Any, ...]] = {}

    def size(x: mx.array) -> tuple[Any, ...]:
        if not least <= (m := x.size // row_elements) <= most:
            raise AutotuneError(f"a kernel for M of {least} to {most} was given M={m}")
        shapes = [(*row_shape(problem, x), width) for width in widths]
        return sizes.setdefault(x.shape, (m, shapes, () if least == most else (m,), grid_for(m)))

    def run(operands: Operands) -> list[mx.array]:
        arrays, x = operands.arrays, operands.x
        m, shapes, scalars, grid = sizes.get(x.shape) or size(x)
        if add is None:
            return multiply(arrays, shapes, dtype, scalars, grid)
        partials = [(tiling.partitions, problem.batch, m, problem.n)]
        sums = multiply(arrays, partials, mx.float32, scalars, grid)
        return add(sums + [arrays[i] for i in addends], shapes, dtype, scalars, add_grid(m))

    return run


def _kernel(
    problem: Matmul, tiling: Tiling, backend: Backend, inputs: list[Binding], outputs: list[Binding]
) -> tuple[metal.Kernel, Callable[[int], tuple[int, int]]]:
    """Build the kernel, and a function from M to its grid."""
    known = [(str(width), f"weights[{i}].width") for i, width in enumerate(problem.widths)]
    if _exact(problem):
        known.append((str(problem.m), "m"))
    else:
        inputs = [*inputs, ("m", "m")]
    constants = tiling.borrowed + declarations(problem, tiling)
    body, threads = operand_lines(inputs + outputs + known) + sources.read(BODY), tiling.threads
    kernel = metal.build(
        backend, tiling.source, constants, body, dict(inputs), dict(outputs), threads
    )
    band_rows, band_tiles = tiling.band * tiling.rows, tiling.band * column_tiles(problem, tiling)
    per_group, layers = tiling.tiles_per_group, problem.batch * tiling.partitions
    return kernel, lambda m: (cdiv(cdiv(m, band_rows) * band_tiles, per_group), layers)


def _exact(problem: Matmul) -> bool:
    return problem.size_range[0] == problem.size_range[1]


def column_tiles(problem: Matmul, tiling: Tiling) -> int:
    widths = problem.widths[:1] if problem.gated else problem.widths
    return sum(cdiv(width, tiling.columns) for width in widths)


def input_bindings(problem: Matmul) -> Iterator[Binding]:
    """Yield a product's inputs, in the order of `Operands.arrays`."""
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


def operand_lines(bindings: list[Binding]) -> str:
    """Write the statements that start a kernel's body by filling its `Operands`."""
    lines = [f"operands.{slot} = {value};\n" for value, slot in bindings]
    return "".join(["autotune::Operands operands = {};\n", *lines])


def declarations(problem: Matmul, tiling: Tiling) -> str:
    """Write the types and constants that every product's kernel expects before it."""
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
    activation = GLU_GATES.get(activation, activation)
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
        **plans.offset_constants(problem),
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
