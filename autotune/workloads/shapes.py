"""Shapes, dtypes, lists of M and whole problems, as people type them."""

import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from autotune.errors import AutotuneError
from autotune.ops.formats import FORMATS, ITEM_BYTES
from autotune.ops.matmul.problem import Matmul
from autotune.ops.problem import Problem, check_size
from autotune.store.records import problem_from_dict
from autotune.workloads import columns
from autotune.workloads.omissions import Omissions
from autotune.workloads.values import clean, flag, whole_number

_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16", "bfloat"), "bfloat16"),
    **dict.fromkeys(("float16", "fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("float32", "fp32", "f32", "float", "single", "tf32"), "float32"),
}
_LIBRARY = re.compile(r"^(mlx\.core|mlx|mx|torch|numpy|np|jnp)\.")
_PACKING = ("bits", "group_size", "mode")
_DENSE_BITS = (0, 16, 32)
_FORMAT = re.compile(
    r"(?:q|int|w)?(?P<bits>[1-8])(?:[ -]?bits?)?(?:[/_ -]?g(?P<group_size>\d{2,3}))?"
)
_TELLING_OPS = ("addmm", "quantized_matmul", "extended_matmul")
_PLAIN_OPS = ("matmul", "linear", "mm", "bmm", "gemm", "gemv")
_AFFINE = (None, "affine")


def parse_shape(text: str) -> tuple[int, int, int]:
    """M, N and K from `4x4096x4096`, `4X4096X4096` or `4,4096,4096`."""
    bare = clean(text).strip("()[]")
    parts = re.split(r"[x\u00d7*]", bare)
    if len(parts) == 1:
        parts = bare.split(",")
    if len(parts) != 3:
        raise AutotuneError(f"a shape is MxNxK, such as 4x4096x4096, not {reprlib.repr(text)}")
    try:
        m, n, k = (_size(name, part) for name, part in zip("MNK", parts, strict=True))
    except AutotuneError as error:
        raise AutotuneError(f"in the shape {reprlib.repr(text)}, {error}") from None
    return m, n, k


def parse_dtype(text: object) -> str:
    """MLX's name for a dtype, from any usual spelling or from the dtype itself."""
    name = re.sub(r"[ _-]", "", _LIBRARY.sub("", clean(text)))
    if name not in _DTYPES:
        listed = ", ".join(ITEM_BYTES)
        raise AutotuneError(f"unknown dtype {reprlib.repr(text)}; choose from {listed}")
    return _DTYPES[name]


def parse_ms(text: str) -> list[int]:
    """The values in a list such as `1-8,512`, ascending.

    A range gives one M for each winner that it needs: every M up to 16, and above that the
    greatest M that it has in each `m_range`.
    """
    found = set()
    for part in clean(text).split(","):
        ends = [_size("M", end) for end in re.split(r"(?<=[0-9 ])[-\u2013]", part, maxsplit=1)]
        m, last = ends[0], ends[-1]
        if m > last:
            raise AutotuneError(f"the range of M {m}-{last} runs backwards")
        while m <= last:
            top = Matmul(m, 1, 1).size_range[1]
            found.add(min(top, last))
            m = top + 1
    return sorted(found)


def as_problem(value: object) -> Problem:
    """A Problem, a shape's text, (m, n, k), or a mapping with a workload's columns."""
    if isinstance(value, Problem):
        return value
    if isinstance(value, str):
        return Matmul(*parse_shape(value))
    if isinstance(value, Mapping):
        row = columns.pick(value, omitted := Omissions())
        flat = (key for key, cell in value.items() if not isinstance(cell, Mapping))
        if unknown := [*omitted.columns, *(key for key in flat if not columns.name_of(key))]:
            raise AutotuneError(f"a problem has no field {reprlib.repr(unknown[0])}")
        return problem_of(row, {})
    sizes = (
        list(value) if isinstance(value, Iterable) and not isinstance(value, bytes | set) else []
    )
    if len(sizes) != 3:
        raise AutotuneError(
            f"a problem is 'MxNxK', (m, n, k) or a mapping, not {reprlib.repr(value)}"
        )
    return problem_of(dict(zip("mnk", sizes, strict=True)), {})


def problem_of(
    row: Mapping[str, Any],
    defaults: Mapping[str, Any],
    note: Callable[[str], None] = lambda reason: None,
) -> Problem:
    """The problem in a row of named cells. `defaults` stands in for what the row lacks.

    A blank dtype or layout takes the default too, but blank or zero bits say that a row is dense.
    `note` is told of a cell that is passed over.
    """
    cells = {name: cell for name, cell in row.items() if not columns.is_blank(cell)}
    shape = cells.pop("shape", None)
    if shape is not None and not cells.keys() >= set("mnk"):
        cells = dict(zip("mnk", parse_shape(str(shape)), strict=True)) | cells
    elif shape is not None:
        note("m, n and k were read, and not the shape beside them")
    for name in "mnk":
        if name in row:
            cells.setdefault(name, row[name])
    # People's own tables have columns under these names too.
    if clean(cells.get("precision")) in _DTYPES:
        cells.setdefault("dtype", cells.pop("precision"))
    if (op := clean(cells.get("op", "matmul"))) not in _TELLING_OPS:
        cells.pop("op", None)
        if op not in _PLAIN_OPS:
            note("read as a plain product, since its op is not one of ours")
    if isinstance(group := cells.get("group"), str) and not clean(group)[0].isdigit():
        del cells["group"]
        note("its group is taken for a label, since it is no list of widths")
    _spell_out(cells, defaults)
    given = {name: _parse(name, cell) for name, cell in cells.items() if name != "calls"}
    if given.get("op") == "addmm" and not given.get("residual"):
        given.setdefault("bias", True)
    packing = _packing(given, defaults, blank_bits="bits" in row and "bits" not in given)
    return problem_from_dict({**defaults, **given, **packing})


def _spell_out(cells: dict[str, Any], defaults: Mapping[str, Any]) -> None:
    """Put our own columns in place of transposes, a format's name, and a bias given as a length."""
    sides = [cells.pop(name, None) for name in ("transpose_a", "transpose_b")]
    if sides != [None, None]:
        usual = clean(cells.get("layout", defaults.get("layout", "nt"))).ljust(2)
        layout = "".join(
            usual[i] if side is None else _letter(side) for i, side in enumerate(sides)
        )
        _agree(cells, "layout", layout)
    if (packing := cells.pop("quantization", None)) is not None:
        for name, value in _format(packing).items():
            _agree(cells, name, value)
    if (
        clean(cells.get("bias"))[:1].isdigit()
        and (length := whole_number("bias", cells["bias"])) > 1
    ):
        if length != whole_number("n", cells.get("n")):
            raise AutotuneError(f"bias must be true, false or the length N, not {length}")
        cells["bias"] = True


def _agree(cells: dict[str, Any], name: str, value: object) -> None:
    if _parse(name, cells.setdefault(name, value)) != value:
        raise AutotuneError(f"{name} is given as both {reprlib.repr(cells[name])} and {value!r}")


def _letter(transposed: object) -> str:
    """BLAS says N or T, and other tables true or false."""
    return "t" if clean(transposed) in ("t", "c") or flag("a transpose", transposed) else "n"


def _format(cell: object) -> dict[str, Any]:
    """The columns that `q4/g32`, `4-bit`, `int8` or `mxfp4` stands for."""
    text = clean(cell)
    if text in FORMATS:
        return {"mode": text}
    if text in ("dense", "false", "no") or text in _DTYPES:
        return {"mode": "dense"}
    if not (found := _FORMAT.fullmatch(text)):
        raise AutotuneError(
            f"unknown quantization {reprlib.repr(cell)}; write it as q4/g64 or mxfp4"
        )
    return {name: int(value) for name, value in found.groupdict().items() if value}


def _packing(
    given: Mapping[str, Any], defaults: Mapping[str, Any], *, blank_bits: bool
) -> dict[str, Any]:
    mode = given.get("mode")
    if mode == "dense" or given.get("bits") in _DENSE_BITS or (blank_bits and mode in _AFFINE):
        return dict.fromkeys(_PACKING)
    inherited = defaults if mode in (None, defaults.get("mode")) else {}
    return {name: given.get(name, inherited.get(name)) for name in _PACKING}


def _size(name: str, value: object) -> int:
    size = whole_number(name, value)
    check_size(name, size)
    return size


def _parse(name: str, cell: Any) -> Any:
    match name:
        case "m" | "n" | "k" | "batch" | "bits" | "group_size":
            return whole_number(name, cell)
        case "dtype":
            return parse_dtype(cell)
        case "bias" | "residual":
            return flag(name, cell)
        case "group":
            widths = cell if isinstance(cell, list | tuple) else str(cell).split("+")
            return [whole_number("a width in a group", width) for width in widths]
    return clean(cell)
