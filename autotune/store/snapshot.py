"""One device's winners for dispatch, read with plain sqlite3."""

import sqlite3
from pathlib import Path

from autotune.backends.device import Device
from autotune.results import Entry
from autotune.store import records, rows, sqlite_file

# Both tables are reached through their indexes, so other devices' rows are never read.
QUERY = """
SELECT winners.*, backend, name AS device, architecture, cores
FROM devices JOIN winners ON winners.device_id = devices.id
WHERE backend = :backend AND name = :device AND architecture = :architecture AND cores = :cores
"""


def read_entries(path: Path, device: Device) -> list[Entry]:
    """The device's winners in every state; none if the file is missing or still empty."""

    def query(connection: sqlite3.Connection) -> list[dict[str, object]]:
        found = connection.execute(QUERY, records.device_to_dict(device))
        names = [column[0] for column in found.description]
        return [dict(zip(names, row, strict=True)) for row in found]

    try:
        return rows.winners_of(sqlite_file.read(Path(path).expanduser(), query) or ())
    except sqlite_file.FAULTS as error:
        raise sqlite_file.failure(path, error) from None
