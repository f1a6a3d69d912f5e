"""The columns of a workload, under the names that people give them."""

import re
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any

from autotune.errors import AutotuneError
from autotune.store import fields
from autotune.workloads.values import clean

# Each row of a file, with its place for messages, such as "line 3".
Rows = Iterator[tuple[str, Mapping[str, Any]]]

MOST_LINES = 200_000
SIZES = ("m", "n", "k", "shape")

_NAMES = {name.replace("_", ""): name for name in (*fields.PROBLEM, "shape", "calls")} | {
    "datatype": "dtype",
    "batchsize": "batch",
    "count": "calls",
    "mxnxk": "shape",
}
_BLANKS = frozenset(("", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "none", "null"))


@lru_cache(1024)
def name_of(heading: object) -> str | None:
    """The column that a heading such as `Group Size` or `M (rows)` names, if it is one of ours."""
    return _NAMES.get(re.sub(r"\([^()]*\)$|[\s_#*:.-]", "", clean(heading)))


def is_complete(names: Collection[str | None]) -> bool:
    """Whether these columns are enough to size a product."""
    return "shape" in names or all(name in names for name in "mnk")


def pick(entry: Mapping[Any, Any]) -> dict[str, Any]:
    """The values of an object's keys that are columns, under our names."""
    row = {}
    for key, value in entry.items():
        if name := name_of(key):
            if name in row:
                raise AutotuneError(f"{name} is given twice")
            row[name] = value
    return row


def is_blank(cell: object) -> bool:
    if isinstance(cell, str):
        return clean(cell) in _BLANKS
    return cell is None or (isinstance(cell, float) and cell != cell)
