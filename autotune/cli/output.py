"""Prints tables, progress and JSON. Only results go to standard output."""

import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Table

from autotune.ops import registry

Record = Mapping[str, Any]
# Wider than any table: a figure cut short with an ellipsis is of no use.
_WIDTH = 400

_log = logging.getLogger("autotune")


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def tell(message: str) -> None:
    print(message, file=sys.stderr)


def note(remark: str) -> None:
    tell(f"Note: {remark}.")


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def rate(tokens_per_second: float) -> str:
    """Write tokens a second to three figures or more."""
    places = 0 if tokens_per_second >= 100 else 1 if tokens_per_second >= 10 else 2
    return f"{tokens_per_second:,.{places}f}"


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], right: range = range(0)
) -> None:
    """Print a table without its empty columns. Those in `right` hold figures."""
    rows = list(rows)
    kept = [index for index in range(len(headers)) if any(row[index] for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index in kept:
        table.add_column(headers[index], justify="right" if index in right else "left")
    for row in rows:
        table.add_row(*(row[index] for index in kept))
    # Cells hold text from files and compilers, which is never markup.
    Console(width=_WIDTH, markup=False, emoji=False, highlight=False).print(table)


def print_results(records: Sequence[Record], extra: Sequence[str] = ("note",)) -> None:
    """Print the table of `tune`, `show` and `bench`, with a column for each key in `extra`."""
    headers = ["shape", "type", "region", "kernel", "stock us", "tuned us", "speed-up", "of limit"]
    rows = (
        [*_result_row(record), *(str(record.get(key) or "") for key in extra)] for record in records
    )
    print_table([*headers, *extra], rows, right=range(4, 8))


def _result_row(record: Record) -> list[str]:
    problem = registry.from_record(record)
    row = [problem.shape, problem.kind, problem.region]
    if record["kernel"] is None:
        return [*row, *["-"] * 5]
    share = record["floor_us"] / record["tuned_us"] if record["tuned_us"] else 0
    # The floor is that of the tensor cores, which an extended product cannot use.
    no_share = record["bound"] == "launch" or problem.op == "extended_matmul"
    # A measured ceiling can read low, and no kernel is faster than the true one.
    part = f"{share:.0%} {record['bound']}" if share < 1 else f"at the {record['bound']} limit"
    limit = record["bound"] if no_share else part
    times = [f"{record[key]:,.1f}" for key in ("stock_us", "tuned_us")]
    return [*row, record["kernel"], *times, f"{record['speedup']:.2f}x", limit]


class _Timed(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"[{record.relativeCreated / 1e3:5.1f} s] {record.getMessage()}"


@contextmanager
def timeline(shown: bool) -> Iterator[None]:
    """Print each phase that is logged inside the block, with the seconds since the start."""
    handler, level = logging.StreamHandler(), _log.level
    handler.setFormatter(_Timed())
    if shown:
        _log.addHandler(handler)
        _log.setLevel(logging.INFO)
    try:
        yield
    finally:
        _log.removeHandler(handler)
        _log.setLevel(level)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Show a bar on a terminal. In a log, print the text before the colon whenever it changes.

    In a `timeline` it is the text before the last colon, which names each problem.
    """
    console, timed = Console(stderr=True), _log.isEnabledFor(logging.INFO)
    if timed or not console.is_terminal:
        shown = ""

        def log(text: str, done: float) -> None:
            nonlocal shown
            if (topic := text.rsplit(":", 1)[0] if timed else text.partition(":")[0]) != shown:
                shown = topic
                _log.info("%s", topic) if timed else tell(f"[{done:4.0%}] {topic}")

        yield log
        return
    columns = (
        progress.BarColumn(20),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    # Each redraw takes the processor from whatever is being timed.
    with progress.Progress(*columns, console=console, transient=True, refresh_per_second=2) as bar:
        task = bar.add_task("starting", total=1.0)
        yield lambda text, done: bar.update(task, description=text, completed=done)
