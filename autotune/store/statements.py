"""Runs the store's SQL within a transaction."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection, delete, insert, select

from autotune.backends.device import Device
from autotune.results import Entry, Trial, Verdict
from autotune.store import codec, rows
from autotune.store.merging import Keyed, supersedes
from autotune.store.schema import DEVICES, ENTRIES, KEYS, TRIALS, VERDICTS

# Rows for one statement: under the 999 variables that every SQLite allows.
_CHUNK = 900


def by_device(results: Iterable[codec.Result]) -> list[tuple[Device, list[codec.Result]]]:
    """Split results into chunks that each have one device and fit one statement."""
    groups = defaultdict(list)
    for result in results:
        groups[result.device].append(result)
    return [
        (device, group[start : start + _CHUNK])
        for device, group in groups.items()
        for start in range(0, len(group), _CHUNK)
    ]


def fetch(connection: Connection, query: sa.Executable) -> list[rows.Row]:
    """Fetch all rows at once, which frees the file for writers while they are decoded."""
    result = connection.execute(query)
    names = list(map(str, result.keys()))
    return [dict(zip(names, row, strict=True)) for row in result.all()]


def matching(table: sa.Table, device: Device | None, *keys: str) -> sa.TextClause:
    """Build the query for a device's rows, or only those with these keys, in any revision."""
    conditions = [rows.OF_DEVICE] * bool(device) + ["problem_key IN :keys"] * bool(keys)
    query = sa.text(rows.query(table.name, *conditions))
    if keys:
        query = query.bindparams(sa.bindparam("keys", keys, expanding=True))
    return query.bindparams(**codec.device_to_record(device)) if device else query


def device_id_of(connection: Connection, device: Device) -> int:
    """Find the device's row, and add it if it is new."""
    columns = asdict(device)
    found: int | None = connection.scalar(select(DEVICES.c.id).filter_by(**columns))
    if found is None:
        connection.execute(insert(DEVICES), columns)
        return device_id_of(connection, device)
    return found


def remove(connection: Connection, results: Sequence[Keyed]) -> None:
    """Delete the rows that have the keys and environments of these results of one device."""
    _delete(connection, *_as_rows(connection, results))


def put(connection: Connection, results: Sequence[Keyed]) -> None:
    """Store one device's results, each in place of any with its key and environment."""
    table, values = _as_rows(connection, results)
    _delete(connection, table, values)
    connection.execute(insert(table), values)


def merge(connection: Connection, reader: rows.Reader, results: Sequence[Keyed]) -> Counter[str]:
    """Store those of one device's results that supersede the stored ones, and count them."""
    device, stored = results[0].device, list[Any]()
    if isinstance(results[0], Entry):
        keys = (result.key[1] for result in results)
        stored += reader.entries(fetch(connection, matching(ENTRIES, device, *keys)))
    else:
        stored += reader.verdicts(fetch(connection, matching(VERDICTS, device)))
    best, changed = {(result.key, result.environment): result for result in stored}, {}
    counts: Counter[str] = Counter()
    for result in results:
        key = result.key, result.environment
        if supersedes(result, best.get(key)):
            counts["replaced" if key in best else "added"] += 1
            best[key] = changed[key] = result
        else:
            counts["kept"] += 1
    if changed:
        put(connection, list(changed.values()))
    return counts


def add_trials(connection: Connection, device: Device, trials: Sequence[Trial]) -> int:
    """Store the trials that are not stored yet, and count them."""
    new = {row["fingerprint"]: row for row in map(rows.trial_row, trials)}
    known = select(TRIALS.c.fingerprint).where(TRIALS.c.fingerprint.in_(list(new)))
    for fingerprint in connection.scalars(known).all():
        del new[fingerprint]
    if new:
        added = insert(TRIALS).values(device_id=device_id_of(connection, device))
        connection.execute(added, list(new.values()))
    return len(new)


def remove_trials(connection: Connection, device: Device, entries: Sequence[Entry]) -> None:
    """Delete the trials of these entries' problems, but for an environment that keeps its entry."""
    kept = sa.exists().where(*(ENTRIES.c[name] == TRIALS.c[name] for name in KEYS[ENTRIES]))
    ours = TRIALS.c.device_id == device_id_of(connection, device)
    named = TRIALS.c.problem_key.in_([entry.problem.key for entry in entries])
    connection.execute(delete(TRIALS).where(ours, named, ~kept))


def _table(result: Entry | Verdict) -> sa.Table:
    return ENTRIES if isinstance(result, Entry) else VERDICTS


def _as_rows(connection: Connection, results: Sequence[Keyed]) -> tuple[sa.Table, list[rows.Row]]:
    device = {"device_id": device_id_of(connection, results[0].device)}
    made = (rows.entry_row(r) if isinstance(r, Entry) else rows.verdict_row(r) for r in results)
    return _table(results[0]), [row | device for row in made]


def _delete(connection: Connection, table: sa.Table, values: Sequence[rows.Row]) -> None:
    same = (table.c[name] == sa.bindparam(name) for name in KEYS[table])
    keys = [{name: row[name] for name in KEYS[table]} for row in values]
    connection.execute(delete(table).where(*same), keys)
