"""Writes a store as JSON, which can be imported, or as CSV or T4, which other tools read."""

import csv
import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from autotune.errors import AutotuneError, warn
from autotune.ops import registry
from autotune.ops.problem import Record
from autotune.results import Entry, Status, Trial, Verdict
from autotune.store import codec, documents, exchange
from autotune.store.database import Store

_SUFFIXES = {".t4.json": "t4", "_t4.json": "t4", ".t4": "t4", ".json": "json", ".csv": "csv"}
FORMATS = ("json", "csv", "t4")
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
_T4_HEAD = {"schema_version": "1.0.0", "metadata": {"timeunit": "milliseconds"}}
_T4_INVALIDITY = {
    Status.OK: "correct",
    Status.WRONG: "correctness",
    Status.COMPILE: "compile",
    Status.TIMEOUT: "timeout",
}


def export(
    store: Store, path: str | Path, *, format: str | None = None, trials: bool = True
) -> int:
    """Write the store to `path`, and return how many entries it holds (for T4, how many trials).

    JSON holds entries, verdicts and, with `trials`, trials. CSV holds entries, and T4 trials.
    """
    chosen = format_of(path, format)
    with suppress(OSError, RuntimeError):
        if store.path and Path(path).expanduser().resolve() == store.path.resolve():
            raise AutotuneError(f"cannot write {path}: it is the database")
    if unknown := sorted(store.operations() - registry.every().keys()):
        warn(f"the export leaves out {unknown[0]!r}, an operation that this release lacks")
    if chosen == "t4":
        history = store.trials()
        documents.write_text(path, documents.dumps(_T4_HEAD, results=map(_t4_result, history)))
        return len(history)
    entries = store.all_entries()
    if chosen == "csv":
        documents.write_text(path, _csv(entries))
    else:
        history = store.trials() if trials else []
        documents.write_text(path, _importable(entries, history, store.all_verdicts()))
    return len(entries)


def format_of(path: str | Path, named: str | None) -> str:
    listed = ", ".join(FORMATS)
    if named is not None:
        if named.lower() not in FORMATS:
            raise AutotuneError(f"unknown export format {named!r}; choose from {listed}")
        return named.lower()
    name = Path(path).name.lower()
    for suffix, format in _SUFFIXES.items():
        if name.endswith(suffix):
            return format
    raise AutotuneError(
        f"cannot tell the format of {path}; end it in .json, .csv or .t4.json, or name one of "
        f"{listed}"
    )


def _importable(
    entries: Sequence[Entry], trials: Sequence[Trial], verdicts: Sequence[Verdict]
) -> str:
    """Write a JSON export, and raise if it is past what import accepts."""
    few = len(entries) + len(trials) + len(verdicts) <= exchange.MOST_ENTRIES
    if few and len(text := exchange.dumps(entries, trials, verdicts)) <= exchange.MOST_BYTES:
        return text
    raise AutotuneError(
        "the export would pass the limits of import; leave out the trials, or write T4"
    )


def _t4_result(trial: Trial) -> Record:
    """Convert a trial to T4 1.0.0, the results format of Kernel Tuner and other autotuners."""
    record = codec.trial_to_record(trial)
    time, stock, error = (record.pop(name) for name in ("time_us", "stock_us", "error"))
    time, stock = (None if us is None else us / 1000 for us in (time, stock))
    measured = (("time", time, "ms"), ("stock_time", stock, "ms"), ("error", error, ""))
    return {
        "timestamp": record.pop("created"),
        "configuration": {**record.pop("params"), "kernel": record.pop("kernel")},
        "times": {"runtimes": [] if time is None else [time]},
        "invalidity": _T4_INVALIDITY.get(trial.status, "runtime"),
        "correctness": int(trial.status is Status.OK),
        "objectives": ["time"],
        "measurements": [
            {"name": name, "value": value, "unit": unit}
            for name, value, unit in measured
            if value is not None
        ],
        "context": record,
    }


def _csv(entries: Sequence[Entry]) -> str:
    """Write entries as CSV. Optional columns come last, so that the others never move."""
    records = list(map(exchange.entry_record, entries))
    product = registry.from_record(dict.fromkeys("mnk", 1)).to_record()
    columns = dict.fromkeys((*product, *codec.EntryFields.__struct_fields__))
    columns |= {name: None for record in records for name in record}
    text = io.StringIO()
    writer = csv.DictWriter(text, list(columns))
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in record.items()} for record in records)
    return text.getvalue()


def _cell(value: Any) -> Any:
    match value:
        case bool():
            return str(value).lower()
        case list():
            return "+".join(map(str, value))
        case dict():
            return " ".join(f"{name}={number}" for name, number in value.items())
        case str():
            # Where the list separator is a semicolon, a spreadsheet starts a cell at each one.
            return ";".join(map(_as_text, value.split(";")))
    return value


def _as_text(text: str) -> str:
    return f"'{text}" if text.lstrip(' "').startswith(_FORMULA_STARTS) else text
