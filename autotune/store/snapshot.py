"""Reads one device's entries and verdicts for dispatch, with plain sqlite3."""

import sqlite3
from pathlib import Path

from autotune.backends.device import Device, Environment
from autotune.results import Entry, Verdict
from autotune.store import codec, rows, sqlite_file
from autotune.store.merging import seen_from


def read_entries(path: Path, device: Device, environment: Environment | None = None) -> list[Entry]:
    """Read what `Store.entries` would; nothing if the file is missing or still empty."""
    return seen_from(environment, rows.Reader(str(path)).entries(_rows(path, "winners", device)))


def read_verdicts(
    path: Path, device: Device | None, environment: Environment | None = None
) -> list[Verdict]:
    """Read what `Store.verdicts` would. Those of another environment are stale."""
    return seen_from(environment, rows.Reader(str(path)).verdicts(_rows(path, "verdicts", device)))


def _rows(path: Path, table: str, device: Device | None) -> list[rows.Row]:
    def select(connection: sqlite3.Connection) -> list[rows.Row]:
        if table not in sqlite_file.tables(connection):
            return []
        # Both tables are reached through their indexes, so other devices' rows are never read.
        if device:
            found = connection.execute(
                rows.query(table, rows.OF_DEVICE), codec.device_to_record(device)
            )
        else:
            found = connection.execute(rows.query(table))
        names = [column[0] for column in found.description]
        return [dict(zip(names, row, strict=True)) for row in found]

    try:
        return sqlite_file.read(Path(path).expanduser(), select) or []
    except sqlite_file.FAULTS as error:
        raise sqlite_file.failure(path, error) from None
