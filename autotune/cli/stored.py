"""Reads the database for the commands that do not change it."""

import os
import warnings
from pathlib import Path

from autotune import backends, locations
from autotune.backends.backend import Backend
from autotune.cli import output
from autotune.dispatch import table
from autotune.errors import AutotuneError
from autotune.families import staleness
from autotune.ops.problem import Record
from autotune.results import Entry, State


def dispatch_table(backend: Backend) -> table.Table:
    """Load the table that dispatch would have. Its reasons say all that its warnings would."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return table.load(backend=backend)


def why_stale(entry: Entry) -> str:
    """Say why an entry is stale here. It is empty for any other, and for another device's."""
    backend = backends.current()
    stale = entry.device == backend.device and staleness.state_of(entry, backend) is State.STALE
    return staleness.why_stale(entry, backend) or "" if stale else ""


def record(entry: Entry) -> Record:
    """Give an entry's fields, with the state that it has on this machine today."""
    from autotune.store import codec

    state = staleness.state_of(entry, backends.current())
    return {**codec.entry_to_record(entry), "state": state.value, "note": why_stale(entry)}


def check_before_writing(database: Path | None, file: str) -> None:
    """Refuse to overwrite a file from a missing database, which would read as an empty one."""
    if database is None or database.exists():
        return
    if os.path.isfile(locations.expand(file)):  # noqa: PTH113 (it never raises)
        raise AutotuneError(f"there is no database at {database}, so {file} is left as it is")
    output.note(f"there is no database at {database}")
