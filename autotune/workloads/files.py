"""Reads a workload from a file, whose kind is told by its content."""

import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.ops.formats import Quantization
from autotune.store import decoding
from autotune.store.codec import LARGEST_COUNT
from autotune.workloads import Workload, columns, from_csv, from_json, from_tunableop
from autotune.workloads.columns import Omissions
from autotune.workloads.rows import problem_of
from autotune.workloads.values import parse_dtype, whole_number

MOST_BYTES = 64 * 2**20


def read_workload(
    path: str | Path,
    *,
    dtype: str = "bfloat16",
    layout: str = "nt",
    quantization: Quantization | None = None,
    note: Callable[[str], None] = warnings.warn,
) -> Workload:
    """Read the problems in a recording, a CSV, JSON or a TunableOp file, and add up their calls.

    The keywords stand in for absent columns. `note` is told of what was not read.
    """
    defaults = {"dtype": parse_dtype(dtype), "layout": layout}
    defaults |= quantization.keywords if quantization else {}
    calls: Workload = Counter()
    omitted = Omissions()
    with decoding.within(f"cannot read the workload {path}"):
        text = decoding.decode(decoding.read_bytes(path, MOST_BYTES))
        for place, row in _rows(text, omitted):
            with decoding.within(place):
                calls[problem_of(row, defaults, partial(omitted.row, place))] += _calls(
                    row.get("calls")
                )
        workload = {problem: count for problem, count in calls.items() if count}
        if not workload:
            raise AutotuneError("; ".join(["it holds no problem to tune", *omitted.notes()]))
    for remark in omitted.notes():
        note(f"in {path}, {remark}")
    return workload


def _rows(text: str, omitted: Omissions) -> columns.Rows:
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if from_json.matches(text):
        return from_json.rows(text, omitted)
    if text.count("\n") > columns.MOST_LINES:
        raise AutotuneError(f"it has more than the limit of {columns.MOST_LINES:,} lines")
    return (from_tunableop if from_tunableop.matches(text) else from_csv).rows(text, omitted)


def _calls(cell: object) -> int:
    count = 1 if columns.is_blank(cell) else whole_number("calls", cell, rounded=True)
    if not 0 <= count <= LARGEST_COUNT:
        raise AutotuneError(f"calls must be from 0 to {LARGEST_COUNT}, not {count}")
    return count
