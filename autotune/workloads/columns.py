"""Recognizes a workload's columns under the names that people give them, and notes the rest."""

import re
import reprlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from autotune.errors import AutotuneError
from autotune.ops import registry
from autotune.ops.problem import Problem
from autotune.workloads.values import clean

# Each row of a file, with its place for messages, such as "line 3".
Rows = Iterator[tuple[str, Mapping[str, Any]]]

MOST_LINES = 200_000
SIZES = ("m", "n", "k", "shape")

# Every operation's fields, each with a value that shows its type where an example has one.
FIELDS: dict[str, Any] = {"norm": 1e-5}
for _operation in registry.every().values():
    for _example in _operation.examples:
        FIELDS |= {k: v for k, v in _example.to_record().items() if FIELDS.get(k) is None}
_SPELLINGS = {
    "dtype": "datatype atype",
    "batch": "b bs batchsize batchcount batches numbatches nbatch batchdim",
    "calls": "count ncalls numcalls callcount",
    "shape": "mxnxk mnk",
    "bits": "nbits qbits wbits weightbits",
    "group_size": "qgroupsize gs",
    "mode": "qmode",
    "bias": "hasbias usebias",
    "activation": "act",
    "layout": "trans transab",
    "transpose_a": "transa ta at opa atrans atranspose atransposed",
    # Alone, the word is the argument of mx.quantized_matmul.
    "transpose_b": "transb tb bt opb btrans btranspose btransposed transpose transposed",
    # CUTLASS's profiler describes each operand, as in `f16:column`.
    "operand_a": "a",
    "operand_b": "",
    "quantization": "quant quantisation",
}
_NAMES = {name.replace("_", ""): name for name in (*FIELDS, *_SPELLINGS)}
_NAMES |= {spelling: name for name, listed in _SPELLINGS.items() for spelling in listed.split()}
_RESULTS = (
    "m_low m_high size_low size_high kernel params source state speedup low high stock_us tuned_us "
    "floor_us error scratch_bytes bound backend device architecture cores mlx os driver tf32 nax "
    "blas created"
)
# Labels, and the results in an export, say nothing about what is computed.
_HARMLESS = frozenset(
    ("id", "index", "name", "label", "layer", "note", "notes", "comment", "comments", "region")
) | {name.replace("_", "") for name in _RESULTS.split()}
_NESTING = ("shape", "problem", "quantization", "epilogue")
_BLANKS = frozenset(("", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "none", "null"))
_MOST_NAMED = 8


@dataclass(slots=True)
class Omissions:
    """Collects the columns and rows that were not read, so that none is dropped in silence."""

    # Each heading with the column that it resembles, and each reason with its rows.
    columns: dict[str, str | None] = field(default_factory=dict)
    rows: dict[str, list[str]] = field(default_factory=dict)

    def row(self, place: str, reason: str) -> None:
        self.rows.setdefault(reason, []).append(place)

    def notes(self) -> Iterator[str]:
        # A likely slip comes first, so that it is among those that are named.
        ordered = sorted(self.columns.items(), key=lambda column: column[1] is None)
        if named := [
            reprlib.repr(h) + (f" (is it {like}?)" if like else "") for h, like in ordered
        ]:
            yield f"{_listed(named)} {'was' if len(named) == 1 else 'were'} not read"
        for reason, places in self.rows.items():
            yield f"{_listed(places)}: {reason}"


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


@lru_cache(1024, typed=True)
def _bare(heading: object) -> str:
    return re.sub(r"\([^()]*\)$|[\s_#*:.-]", "", clean(heading))


def name_of(heading: object) -> str | None:
    """Name the column that a heading such as `Group Size` or `M (rows)` means, if it is ours."""
    return _NAMES.get(_bare(heading))


def names_of(headings: Collection[object]) -> list[str | None]:
    """Name the column of each heading. `B` is the batch, unless `A` or a batch is beside it."""
    names, bare = [name_of(h) for h in headings], [_bare(h) for h in headings]
    if "b" in bare and ("a" in bare or names.count("batch") > 1):
        names[bare.index("b")] = "operand_b"
    return names


def is_complete(names: Collection[str | None]) -> bool:
    """Tell whether these columns can size a problem, or at least say what they lack."""
    other = "op" in names and sum(type(FIELDS.get(name or "")) is int for name in names) >= 3
    return other or "shape" in names or bool(problem_types(names))


def problem_types(names: Collection[str | None]) -> list[type[Problem]]:
    """List the types of problem that have all their needed fields among these columns."""
    kinds = (operation.problem for operation in registry.every().values())
    return [kind for kind in kinds if all(name in names for name in kind.needed())]


def omit(heading: object, omitted: Omissions) -> None:
    """Note a column that is not ours, with the one that it may be a slip for."""
    if str(heading) not in omitted.columns and _bare(heading) not in _HARMLESS:
        # Only the first few are named, and a file may have a new key in every entry.
        few = len(omitted.columns) < 100
        like = few and get_close_matches(_bare(heading)[:40], _NAMES, n=1, cutoff=0.75)
        omitted.columns[str(heading)] = _NAMES[like[0]] if like else None


def pick(entry: Mapping[Any, Any], omitted: Omissions) -> dict[str, Any]:
    """Collect the values of an object's keys that are columns, nested ones included."""
    row: dict[str, Any] = {}
    for (key, value), name in zip(entry.items(), names_of(entry), strict=True):
        found = {name: value} if name else {}
        if isinstance(value, Mapping) and (name or _bare(key)) in _NESTING:
            found = pick(value, omitted)
        elif not name:
            omit(key, omitted)
        if twice := found.keys() & row.keys():
            raise AutotuneError(f"{min(twice)} is given twice")
        row |= found
    return row


def is_blank(cell: object) -> bool:
    if isinstance(cell, str):
        return clean(cell) in _BLANKS
    return cell is None or (isinstance(cell, float) and cell != cell)
