"""The database, as the commands that only read it need it."""

import os
import warnings
from pathlib import Path

from autotune.backends.backend import Backend
from autotune.cli import output
from autotune.dispatch import table
from autotune.errors import AutotuneError


def dispatch_table(backend: Backend) -> table.Table:
    """The table that dispatch would have. Its reasons say all that its warnings would."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return table.load(backend=backend)


def check_before_writing(database: Path | None, file: str) -> None:
    """A missing database reads as an empty one, which must not take the place of earlier work."""
    if database is None or database.exists():
        return
    if os.path.isfile(os.path.expanduser(file)):  # noqa: PTH111, PTH113 (they never raise)
        raise AutotuneError(f"there is no database at {database}, so {file} is left as it is")
    output.note(f"there is no database at {database}")
