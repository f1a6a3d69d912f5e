"""Works out the sizes of kernels/metal/attention.h for one config, and launches it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import mlx.core as mx

from autotune.backends import metal, sources
from autotune.backends.backend import Backend, Shape
from autotune.families.family import Params, Plan
from autotune.ops.attention.operands import Operands, as_output, stored_shape
from autotune.ops.attention.problem import Attention
from autotune.ops.formats import DTYPES, ITEM_BYTES
from autotune.ops.problem import cdiv

SOURCES = ("metal/attention.metal", "metal/attention_body.metal", "metal/attention_join.metal")

# Takes a call, the shapes of the outputs, and the arrays that its `Variant` names.
Attend = Callable[[Operands, Sequence[Shape], Sequence[mx.array]], list[mx.array]]


@dataclass(frozen=True, slots=True)
class Tiling:
    """The sizes of one threadgroup's tiles, registers and memory, named as in the kernel."""

    problem: Attention
    params: Params

    @property
    def rows(self) -> int:
        return 8 * self.params["row_tiles"]

    @property
    def simdgroups(self) -> int:
        """Count the simdgroups, each of which sums `chunks` times 32 columns of the values."""
        return cdiv(self.problem.value_size, 32 * self.params["chunks"])

    @property
    def threads(self) -> int:
        return 32 * self.simdgroups

    @property
    def keys(self) -> int:
        return 8 * self.params["key_tiles"] * self.simdgroups

    @property
    def registers(self) -> int:
        row_tiles, key_tiles = self.params["row_tiles"], self.params["key_tiles"]
        return 8 * row_tiles * self.params["chunks"] + key_tiles * (8 + 2 * row_tiles)

    @property
    def shared_bytes(self) -> int:
        query = 32 * cdiv(self.problem.head_size, 32) * ITEM_BYTES[self.problem.dtype]
        return self.rows * (query + 4 * (self.keys + 3))

    def teams(self, batch: int, rows: int) -> int:
        return batch * self.problem.kv_heads * cdiv(self.problem.heads_per_kv * rows, self.rows)


@dataclass(frozen=True, slots=True)
class Variant:
    """A file that includes attention.h, and the fields that its `Inputs` has beside the call.

    Attributes:
        arrays, outputs: Each is a parameter of the kernel, and a field of the same name.
        values: The expression that fills each other field.
    """

    source: str
    arrays: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    values: Mapping[str, str] = field(default_factory=dict)
    constants: Mapping[str, float] = field(default_factory=dict)


def plan(problem: Attention, params: Params, backend: Backend) -> Plan:
    attend = attender(Tiling(problem, params), Variant(SOURCES[0]), backend)

    def run(call: Operands) -> list[mx.array]:
        return as_output(call, *attend(call, [stored_shape(call, problem.value_size)], ()))

    return run


def attender(tiling: Tiling, variant: Variant, backend: Backend) -> Attend:
    """Plan one launch, or for split keys one that makes parts and one that joins them.

    Metal promises no order between threadgroups, so no one of them can join the rest.
    """
    problem, most_splits = tiling.problem, tiling.params["splits"]
    dtype, width, tile = DTYPES[problem.dtype], problem.value_size, tiling.keys
    dtypes = (mx.float32 if most_splits > 1 else dtype, *(dtype for _ in variant.outputs))
    attend = _kernel(tiling, variant, backend)
    join, teams_for = _join_kernel(problem, backend), cache(tiling.teams)

    def run(call: Operands, shapes: Sequence[Shape], more: Sequence[mx.array]) -> list[mx.array]:
        batch, heads, rows, _ = call.queries.shape
        teams = teams_for(batch, rows)
        sinks = [] if call.sinks is None else [_in_device_memory(call.sinks[None])]
        inputs = [*_views(call), *sinks, *map(_in_device_memory, more)]
        scalars = call.reach, float(call.scale)
        if most_splits == 1:
            return attend(inputs, shapes, dtypes, scalars, (teams, 1))
        # A batch fills the chip with fewer splits.
        splits = max(1, min(most_splits // batch, cdiv(call.slots, tile)))
        parts_shape = batch * heads, rows, splits, width + 2
        parts, *others = attend(
            inputs, [parts_shape, *shapes[1:]], dtypes, scalars, (teams, splits)
        )
        grid = batch * heads * rows, cdiv(width, 32)
        return [*join([parts, *sinks], shapes[:1], dtype, (), grid), *others]

    return run


def _views(call: Operands) -> list[mx.array]:
    """List the inputs that `_bindings` names, except the sinks. None of them is copied."""
    batch, heads, rows, _ = call.queries.shape
    arrays = [call.queries, *call.keys, *call.values]
    if call.mask is not None:
        arrays.append(mx.broadcast_to(call.mask, (batch, heads, rows, call.slots)))
    if call.bounds is not None:
        arrays.append(mx.broadcast_to(call.bounds, (batch, call.bounds.shape[-1])))
    return list(map(_in_device_memory, arrays))


def _in_device_memory(array: mx.array) -> mx.array:
    """Broadcast a tiny array along its first axis of one, or else along a new last axis.

    The kernel reads the length of the keys, which only a batch of one can make so few.
    """
    if array.size >= metal.FEWEST_DEVICE_ELEMENTS:
        return array
    array = array if 1 in array.shape else array[..., None]
    shape = list(array.shape)
    shape[shape.index(1)] = metal.FEWEST_DEVICE_ELEMENTS
    return mx.broadcast_to(array, shape)


def _bindings(problem: Attention, variant: Variant) -> dict[str, str]:
    """Map each input array's name to the field of `Inputs` that it fills."""
    parts = ("words", "scales", "biases") if problem.quantization else ("elements",)
    bindings = {"q": "call.queries"}
    for name, side in (("k", "keys"), ("v", "values")):
        bindings |= {f"{name}{i}": f"call.{side}.{part}" for i, part in enumerate(parts)}
    optional = {"mask": problem.mask, "bounds": problem.bounded, "sinks": problem.sinks}
    bindings |= {name: f"call.{name}" for name, present in optional.items() if present}
    return bindings | {name: name for name in variant.arrays}


def _kernel(tiling: Tiling, variant: Variant, backend: Backend) -> metal.Kernel:
    problem, params, packing = tiling.problem, tiling.params, tiling.problem.quantization
    bindings = _bindings(problem, variant)
    values = {**variant.values, **{name: name for name in variant.outputs}}
    for name, slot in bindings.items():
        values |= {f"{slot}.first": name, f"{slot}.steps": f"{name}_strides"}
    lines = [f"inputs.{slot} = {value};\n" for slot, value in values.items()]
    types = {
        "Scale": "T",
        "Mask": "bool" if problem.mask == "boolean" else "T",
        "Out": "float" if params["splits"] > 1 else "T",
    }
    constants = {
        **{name.upper(): params[name] for name in ("row_tiles", "key_tiles", "chunks")},
        "SIMDGROUPS": tiling.simdgroups,
        "ROW_LANES": min(32, 1 << (tiling.threads // tiling.rows).bit_length() - 1),
        "SPLIT": params["splits"] > 1,
        "KV_HEADS": problem.kv_heads,
        "HEAD_SIZE": problem.head_size,
        "CAUSAL": problem.causal,
        "BOOLEAN_MASK": problem.mask == "boolean",
        "ADDITIVE_MASK": problem.mask == "additive",
        "SINKS": problem.sinks,
        "BOUNDED": problem.bounded,
        **({"BITS": packing.bits, "GROUP": packing.group_size, "AFFINE": True} if packing else {}),
        **variant.constants,
    }
    known = _declarations(problem, types, constants)
    body = "".join(["autotune::Inputs inputs = {};\n", *lines, sources.read(SOURCES[1])])
    names = (*bindings, "window", "scale"), ("out", *variant.outputs)
    return metal.build(backend, variant.source, known, body, *names, tiling.threads, views=True)


def _join_kernel(problem: Attention, backend: Backend) -> metal.Kernel:
    sink = "-INFINITY"
    if problem.sinks:
        sink = "float(sinks[query / parts_shape[1] % autotune::HEADS * sinks_strides[1]])"
    body = (
        "const int query = int(threadgroup_position_in_grid.y);\n"
        "const int lane = int(thread_index_in_simdgroup);\n"
        "const int column = 32 * int(threadgroup_position_in_grid.z) + lane;\n"
        f"autotune::join(parts, out, {sink}, parts_shape[1], parts_shape[2], query, column);\n"
    )
    known = _declarations(problem, {}, {"SIMDGROUPS": 1})
    inputs = ("parts", "sinks")[: 1 + problem.sinks]
    return metal.build(backend, SOURCES[2], known, body, inputs, ["out"], 32, views=True)


def _declarations(
    problem: Attention, types: Mapping[str, str], constants: Mapping[str, float]
) -> str:
    sizes = {"HEADS": problem.heads, "VALUE_SIZE": problem.value_size}
    block = metal.declarations({"T": metal.TYPES[problem.dtype], **types}, {**sizes, **constants})
    return f"#define AUTOTUNE_PACKED {int(bool(problem.quantization))}\n{block}"
