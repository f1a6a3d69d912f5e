"""Turns a row of named cells into a problem, however the cells are spelt."""

import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from autotune.errors import AutotuneError
from autotune.ops import registry
from autotune.ops.fields import check_choice
from autotune.ops.formats import FORMATS
from autotune.ops.matmul.problem import Matmul
from autotune.ops.problem import Problem
from autotune.workloads import columns
from autotune.workloads.columns import Omissions
from autotune.workloads.values import (
    DTYPES,
    clean,
    flag,
    fraction,
    parse_dtype,
    parse_shape,
    whole_number,
)

_PACKING = ("bits", "group_size", "mode")
_DENSE_BITS = (0, 16, 32)
_FORMAT = re.compile(
    r"(?:q|int|w)?(?P<bits>[1-8])(?:[ -]?bits?)?(?:[/_ -]?g(?P<group_size>\d{2,3}))?"
)
_TELLING_OPS = ("addmm", "quantized_matmul", "extended_matmul")
_PLAIN_OPS = ("matmul", "linear", "mm", "bmm", "gemm", "gemv")
_AFFINE = (None, "affine")


def as_problem(value: object) -> Problem:
    """Read a Problem, a shape's text, (m, n, k), or a mapping with a workload's columns."""
    if isinstance(value, Problem):
        return value
    if isinstance(value, str):
        return registry.from_text(value, {"dtype": "bfloat16"}) or Matmul(*parse_shape(value))
    if isinstance(value, Mapping):
        row = columns.pick(value, omitted := Omissions())
        flat = (key for key, cell in value.items() if not isinstance(cell, Mapping))
        if unknown := [*omitted.columns, *(key for key in flat if not columns.name_of(key))]:
            raise AutotuneError(f"a problem has no field {reprlib.repr(unknown[0])}")
        return problem_of(row, {})
    sizes = list(value) if isinstance(value, Iterable) else []
    if len(sizes) != 3 or isinstance(value, bytes | set):
        raise AutotuneError(
            f"a problem is 'MxNxK', (m, n, k) or a mapping, not {reprlib.repr(value)}"
        )
    return problem_of(dict(zip("mnk", sizes, strict=True)), {})


def problem_of(
    row: Mapping[str, Any],
    defaults: Mapping[str, Any],
    note: Callable[[str], None] = lambda reason: None,
) -> Problem:
    """Read the problem in a row of named cells. `defaults` stands in for what the row lacks.

    A blank dtype or layout takes the default too, but blank or zero bits say that a row is dense.
    `note` is told of a cell that is passed over.
    """
    cells = {name: cell for name, cell in row.items() if not columns.is_blank(cell)}
    cells.pop("calls", None)
    problem = _other_operation(cells, row, defaults) or _product(cells, row, defaults, note)
    read = problem.to_workload_row(1).keys() | problem.record_keys()
    for name in (cells.keys() & columns.FIELDS.keys()) - read:
        note(f"{name} was not read, since {problem.op} has none")
    return problem


def _other_operation(
    cells: dict[str, Any], row: Mapping[str, Any], defaults: Mapping[str, Any]
) -> Problem | None:
    """Read a row whose `shape`, `op` or sizes show that it is not a plain product."""
    filled = frozenset(name for name, cell in cells.items() if cell not in (0, "0"))
    kind = _type_of(clean(cells.get("op")), filled)
    if kind is Matmul and "shape" not in cells:
        return None
    _spell_out_format(cells)
    wanted = cells.keys() & {"dtype", *_PACKING} if kind is Matmul else cells.keys() - {"shape"}
    given = {name: _parse(name, cells[name]) for name in wanted}
    record = {"dtype": defaults.get("dtype", "bfloat16"), **given, **_packing(given, defaults, row)}
    if record.get("op") not in registry.every()[kind.operation].ops:
        record.pop("op", None)
    found = registry.from_text(str(cells["shape"]), record) if "shape" in cells else None
    return found or (None if kind is Matmul else kind.from_record(record))


@lru_cache(256)
def _type_of(op: str, given: frozenset[str]) -> type[Problem]:
    """Find the type that `op` names, or else the one that the given fields fit most closely."""
    named = [each.problem for each in registry.every().values() if op in (each.name, *each.ops)]

    def fit(kind: type[Problem]) -> tuple[int, ...]:
        return len(kind.needed()), -len(given - kind.record_keys()), -len(kind.record_keys())

    found = named or ([] if op in _PLAIN_OPS else columns.problem_types(given))
    return max(found, key=fit, default=Matmul)


def _product(
    cells: dict[str, Any],
    row: Mapping[str, Any],
    defaults: Mapping[str, Any],
    note: Callable[[str], None],
) -> Matmul:
    shape = cells.pop("shape", None)
    if shape is not None and not cells.keys() >= set("mnk"):
        cells = dict(zip("mnk", parse_shape(str(shape)), strict=True)) | cells
    elif shape is not None:
        note("m, n and k were read, and not the shape beside them")
    for name in "mnk":
        if name in row:
            cells.setdefault(name, row[name])
    # People's own tables have columns under these names too.
    if clean(cells.get("precision")) in DTYPES:
        cells.setdefault("dtype", cells.pop("precision"))
    if (op := clean(cells.get("op", "matmul"))) not in _TELLING_OPS:
        cells.pop("op", None)
        if op not in _PLAIN_OPS:
            if not cells.keys() >= set("mnk"):
                registry.from_record({"op": op})
            note("read as a plain product, since its op is not one of ours")
    if isinstance(group := cells.get("group"), str) and not clean(group)[0].isdigit():
        del cells["group"]
        note("its group is taken for a label, since it is no list of widths")
    _spell_out_operands(cells, note)
    _spell_out(cells, defaults)
    given = {name: _parse(name, cell) for name, cell in cells.items()}
    if given.get("op") == "addmm" and not given.get("residual"):
        given.setdefault("bias", True)
    return Matmul.from_record({**defaults, **given, **_packing(given, defaults, row)})


def _spell_out(cells: dict[str, Any], defaults: Mapping[str, Any]) -> None:
    """Put our own columns in place of transposes, a format's name, and a bias given as a length."""
    sides = [cells.pop(name, None) for name in ("transpose_a", "transpose_b")]
    if sides != [None, None]:
        usual = clean(cells.get("layout", defaults.get("layout", "nt"))).ljust(2)
        layout = "".join(
            usual[i] if side is None else _letter(side) for i, side in enumerate(sides)
        )
        _agree(cells, "layout", layout)
    _spell_out_format(cells)
    if (
        clean(cells.get("bias"))[:1].isdigit()
        and (length := whole_number("bias", cells["bias"])) > 1
    ):
        if length != whole_number("n", cells.get("n")):
            raise AutotuneError(f"bias must be true, false or the length N, not {length}")
        cells["bias"] = True


def _spell_out_operands(cells: dict[str, Any], note: Callable[[str], None]) -> None:
    """Put a dtype, a format and transposes in place of A and B given as `f16` or `f16:column`."""
    for side in "ab":
        kind, _, order = clean(cells.pop(f"operand_{side}", "")).partition(":")
        if order:
            check_choice("order", order, ("row", "column"))
            cells.setdefault(f"transpose_{side}", order == "column")
        if side == "b" and not kind.isdigit() and _FORMAT.fullmatch(kind):
            cells.setdefault("quantization", kind)
        elif order or kind in DTYPES:
            _agree(cells, "dtype", parse_dtype(kind))
        elif kind:
            note(f"{side.upper()} was not read, since it is no dtype")


def _spell_out_format(cells: dict[str, Any]) -> None:
    if (packing := cells.pop("quantization", None)) is not None:
        for name, value in _format(packing).items():
            _agree(cells, name, value)


def _agree(cells: dict[str, Any], name: str, value: object) -> None:
    if _parse(name, cells.setdefault(name, value)) != value:
        raise AutotuneError(f"{name} is given as both {reprlib.repr(cells[name])} and {value!r}")


def _letter(transposed: object) -> str:
    """Read a transpose, which BLAS writes as N or T, and other tables as true or false."""
    return "t" if clean(transposed) in ("t", "c") or flag("a transpose", transposed) else "n"


def _format(cell: object) -> dict[str, Any]:
    """Give the columns that `q4/g32`, `4-bit`, `int8` or `mxfp4` stands for."""
    text = clean(cell)
    if text in FORMATS:
        return {"mode": text}
    if text in ("dense", "false", "no") or text in DTYPES:
        return {"mode": "dense"}
    if not (found := _FORMAT.fullmatch(text)):
        raise AutotuneError(
            f"unknown quantization {reprlib.repr(cell)}; write it as q4/g64 or mxfp4"
        )
    return {name: int(value) for name, value in found.groupdict().items() if value}


def _packing(
    given: Mapping[str, Any], defaults: Mapping[str, Any], row: Mapping[str, Any]
) -> dict[str, Any]:
    mode, blank_bits = given.get("mode"), "bits" in row and "bits" not in given
    if mode == "dense" or given.get("bits") in _DENSE_BITS or (blank_bits and mode in _AFFINE):
        return dict.fromkeys(_PACKING)
    inherited = defaults if mode in (None, defaults.get("mode")) else {}
    return {name: given.get(name, inherited.get(name)) for name in _PACKING}


def _parse(name: str, cell: Any) -> Any:
    """Convert a cell to the type that its field has in a record."""
    if name == "dtype":
        return parse_dtype(cell)
    match columns.FIELDS.get(name):
        case bool():
            return flag(name, cell)
        case int():
            return whole_number(name, cell)
        case float():
            return fraction(name, cell)
        case list():
            widths = cell if isinstance(cell, list | tuple) else str(cell).split("+")
            return [whole_number(f"a width in a {name}", width) for width in widths]
        case None if not isinstance(cell, str):
            return cell
    return clean(cell)
