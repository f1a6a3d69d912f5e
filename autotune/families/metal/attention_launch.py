"""The sizes of kernels/metal/attention.metal for one config, and the plan that launches it."""

from collections.abc import Mapping
from dataclasses import dataclass

import mlx.core as mx

from autotune.backends import metal, sources
from autotune.backends.backend import Backend
from autotune.families.family import Params, Plan
from autotune.ops.attention.operands import Operands, as_output, stored_shape
from autotune.ops.attention.problem import Attention
from autotune.ops.formats import DTYPES, ITEM_BYTES
from autotune.ops.problem import cdiv

SOURCES = ("metal/attention.metal", "metal/attention_body.metal", "metal/attention_join.metal")
# MLX passes a smaller array in the `constant` address space, where a `device` pointer cannot point.
_FEWEST_ITEMS = 8


@dataclass(frozen=True, slots=True)
class Tiling:
    """What one threadgroup holds, under the names that the kernel gives it."""

    problem: Attention
    params: Params

    @property
    def rows(self) -> int:
        return 8 * self.params["row_tiles"]

    @property
    def simdgroups(self) -> int:
        """Each sums `chunks` times 32 columns of the values."""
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
        return batch * self.problem.kv_heads * cdiv(self.problem.group * rows, self.rows)


def plan(problem: Attention, params: Params, backend: Backend) -> Plan:
    """One launch, or for split keys one that makes parts and one that joins them.

    Metal promises no order between threadgroups, so no one of them can join the rest.
    """
    tiling, dtype, split = Tiling(problem, params), DTYPES[problem.dtype], params["splits"] > 1
    attend = metal.launcher(
        backend, _kernel(tiling), tiling.threads, mx.float32 if split else dtype
    )
    join = metal.launcher(backend, _join_kernel(problem), 32, dtype)
    width, tile = problem.value_size, tiling.keys

    def run(call: Operands) -> list[mx.array]:
        batch, heads, rows, _ = call.queries.shape
        shape, teams = stored_shape(call, width), tiling.teams(batch, rows)
        sinks = [] if call.sinks is None else [_in_device_memory(call.sinks[None])]
        inputs = [*_views(call), *sinks, call.reach, float(call.scale)]
        if not split:
            return as_output(call, *attend(inputs, [shape], teams, 1))
        # A batch fills the chip with fewer splits.
        splits = max(1, min(params["splits"] // batch, cdiv(call.slots, tile)))
        parts = attend(inputs, [(batch * heads, rows, splits, width + 2)], teams, splits)
        return as_output(
            call, *join([*parts, *sinks], [shape], batch * heads * rows, cdiv(width, 32))
        )

    return run


def _views(call: Operands) -> list[mx.array]:
    """The inputs that `_kernel` names, but for the sinks. None of them is copied."""
    batch, heads, rows, _ = call.queries.shape
    arrays = [call.queries, *call.keys, *call.values]
    if call.mask is not None:
        arrays.append(mx.broadcast_to(call.mask, (batch, heads, rows, call.slots)))
    if call.bounds is not None:
        arrays.append(mx.broadcast_to(call.bounds, (batch, 3)))
    return [_in_device_memory(array) for array in arrays]


def _in_device_memory(array: mx.array) -> mx.array:
    """A tiny array is broadcast along its first axis of one, or else along a new last axis.

    The kernel reads the length of the keys, which only a batch of one can make so few.
    """
    if array.size >= _FEWEST_ITEMS:
        return array
    array = array if 1 in array.shape else array[..., None]
    shape = list(array.shape)
    shape[shape.index(1)] = _FEWEST_ITEMS
    return mx.broadcast_to(array, shape)


def _kernel(tiling: Tiling) -> metal.Kernel:
    problem, params, packing = tiling.problem, tiling.params, tiling.problem.quantization
    parts = ("words", "scales", "biases") if packing else ("elements",)
    fields = {"q": "queries"}
    for name, cache in (("k", "keys"), ("v", "values")):
        fields |= {f"{name}{i}": f"{cache}.{part}" for i, part in enumerate(parts)}
    optional = {"mask": problem.mask, "bounds": problem.bounded, "sinks": problem.sinks}
    fields |= {name: name for name, present in optional.items() if present}
    lines = ["autotune::Call call = {};\n"]
    for name, field in fields.items():
        lines.append(f"call.{field}.first = {name};\ncall.{field}.steps = {name}_strides;\n")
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
    }
    header = _declarations(problem, types, constants) + sources.read(SOURCES[0])
    body = "".join(lines) + sources.read(SOURCES[1])
    inputs = (*fields, "window", "scale")
    return metal.Kernel("autotune_attention", inputs, ("out",), header, body, views=True)


def _join_kernel(problem: Attention) -> metal.Kernel:
    sink = "-INFINITY"
    if problem.sinks:
        sink = "float(sinks[query / parts_shape[1] % autotune::HEADS * sinks_strides[1]])"
    body = (
        "const int query = int(threadgroup_position_in_grid.y);\n"
        "const int lane = int(thread_index_in_simdgroup);\n"
        "const int column = 32 * int(threadgroup_position_in_grid.z) + lane;\n"
        f"autotune::join(parts, out, {sink}, parts_shape[1], parts_shape[2], query, column);\n"
    )
    header = _declarations(problem, {}, {"SIMDGROUPS": 1}) + sources.read(SOURCES[2])
    inputs = ("parts", "sinks")[: 1 + problem.sinks]
    return metal.Kernel("autotune_attention_join", inputs, ("out",), header, body, views=True)


def _declarations(
    problem: Attention, types: Mapping[str, str], constants: Mapping[str, int]
) -> str:
    sizes = {"HEADS": problem.heads, "VALUE_SIZE": problem.value_size}
    block = metal.declarations({"T": metal.TYPES[problem.dtype], **types}, {**sizes, **constants})
    return f"#define AUTOTUNE_PACKED {int(bool(problem.quantization))}\n{block}"
