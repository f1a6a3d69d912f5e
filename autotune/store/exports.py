"""Writes a store as JSON, which can be imported, or as CSV or T4, which other tools read."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.errors import AutotuneError
from autotune.results import Entry, State, Trial
from autotune.store import atomic, documents, fields, imports, records, rows, spaces, t4

if TYPE_CHECKING:
    from autotune.store.database import Store

_SUFFIXES = {".t4.json": "t4", "_t4.json": "t4", ".t4": "t4", ".json": "json", ".csv": "csv"}
FORMATS = ("json", "csv", "t4")
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def export(
    store: "Store", path: str | Path, *, format: str | None = None, trials: bool = True
) -> int:
    """Write the store to `path`, and return how many winners it holds (for T4, how many trials).

    JSON holds the winners and, with `trials`, the trials. CSV holds winners, and T4 trials.
    """
    chosen = _format(path, format)
    with suppress(OSError, RuntimeError):
        if store.path and Path(path).expanduser().resolve() == store.path.resolve():
            raise AutotuneError(f"cannot write {path}: it is the database")
    if chosen == "t4":
        history = store.trials()
        atomic.write_text(path, t4.pieces(history))
        return len(history)
    winners = store.entries()
    if chosen == "csv":
        atomic.write_text(path, _csv(winners))
    else:
        atomic.write_text(path, _importable(winners, store.trials() if trials else ()))
    return len(winners)


def dumps(winners: Iterable[Entry], trials: Iterable[Trial] = ()) -> str:
    """The JSON export of these entries. A winner whose config no longer exists is marked stale."""
    return "".join(_json(winners, trials))


def _format(path: str | Path, named: str | None) -> str:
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


def _json(winners: Iterable[Entry], trials: Iterable[Trial]) -> Iterator[str]:
    return documents.pieces(
        {"format": imports.FORMAT, "version": imports.VERSION, "spaces": spaces.fingerprint()},
        winners=map(_winner_record, sorted(winners, key=rows.winner_order)),
        trials=map(records.trial_to_dict, sorted(trials, key=rows.trial_order)),
    )


def _importable(winners: Sequence[Entry], trials: Sequence[Trial]) -> Iterator[str]:
    """A backup that import would refuse is worse than none."""
    size = 0
    for piece in _json(winners, trials):
        size += len(piece)
        if size > imports.MOST_BYTES or len(winners) + len(trials) > imports.MOST_ENTRIES:
            raise AutotuneError(
                "the export would pass the limits of import; leave out the trials, or write T4"
            )
        yield piece


def _winner_record(winner: Entry) -> records.Record:
    unknown = spaces.why_unknown(winner.config, winner.device.backend)
    return records.winner_to_dict(replace(winner, state=State.STALE) if unknown else winner)


def _csv(winners: Iterable[Entry]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(fields.WINNER))
    writer.writeheader()
    for record in map(_winner_record, winners):
        writer.writerow({name: _cell(value) for name, value in record.items()})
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
