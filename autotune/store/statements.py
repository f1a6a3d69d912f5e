"""The SQL that the store runs within a transaction."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection, delete, insert, select

from autotune.backends.device import Device
from autotune.ops.problem import Problem
from autotune.results import Entry, Trial, Verdict
from autotune.store import codec, rows
from autotune.store.merging import supersedes
from autotune.store.schema import DEVICES, ENTRIES, TRIALS, VERDICTS

# Rows for one statement: under the 999 variables that every SQLite allows.
_CHUNK = 900


def by_device(results: Iterable[codec.Result]) -> list[tuple[Device, list[codec.Result]]]:
    """Chunks that each fit one statement."""
    groups = defaultdict(list)
    for result in results:
        groups[result.device].append(result)
    return [
        (device, group[start : start + _CHUNK])
        for device, group in groups.items()
        for start in range(0, len(group), _CHUNK)
    ]


def fetch(connection: Connection, query: sa.Executable) -> list[rows.Row]:
    """Fetching all at once frees the file for writers while the rows are decoded."""
    result = connection.execute(query)
    names = list(map(str, result.keys()))
    return [dict(zip(names, row, strict=True)) for row in result.all()]


def matching(table: sa.Table, device: Device | None, problem: Problem | None = None) -> Any:
    conditions = [rows.OF_DEVICE] * bool(device) + ["problem_key = :key"] * bool(problem)
    values = codec.device_to_record(device) if device else {}
    values |= {"key": problem.key} if problem else {}
    return sa.text(rows.query(table.name, *conditions)).bindparams(**values)


def joined(table: sa.Table) -> Any:
    chip = (DEVICES.c.backend, DEVICES.c.name.label("device"), *DEVICES.c["architecture", "cores"])
    return select(table, *chip).join_from(DEVICES, table)


def device_id_of(connection: Connection, device: Device) -> int:
    columns = asdict(device)
    found: int | None = connection.scalar(select(DEVICES.c.id).filter_by(**columns))
    if found is None:
        connection.execute(insert(DEVICES), columns)
        return device_id_of(connection, device)
    return found


def among(connection: Connection, table: sa.Table, device: Device, like: Iterable[Entry]) -> Any:
    ours = table.c.device_id == device_id_of(connection, device)
    return ours & table.c.problem_key.in_([entry.problem.key for entry in like])


def put_entries(connection: Connection, device: Device, entries: Sequence[Entry]) -> None:
    values = list(map(rows.entry_row, entries))
    connection.execute(delete(ENTRIES).where(among(connection, ENTRIES, device, entries)))
    connection.execute(insert(ENTRIES).values(device_id=device_id_of(connection, device)), values)


def merge_entries(
    connection: Connection, reader: rows.Reader, device: Device, entries: Sequence[Entry]
) -> Counter[str]:
    query = joined(ENTRIES).where(among(connection, ENTRIES, device, entries))
    best = {entry.problem.key: entry for entry in reader.entries(fetch(connection, query))}
    counts: Counter[str] = Counter()
    changed = {}
    for entry in entries:
        key = entry.problem.key
        if supersedes(entry, best.get(key)):
            counts["replaced" if key in best else "added"] += 1
            best[key] = changed[key] = entry
        else:
            counts["kept"] += 1
    if changed:
        put_entries(connection, device, list(changed.values()))
    return counts


def add_trials(connection: Connection, device: Device, trials: Sequence[Trial]) -> int:
    new = {row["fingerprint"]: row for row in map(rows.trial_row, trials)}
    known = select(TRIALS.c.fingerprint).where(TRIALS.c.fingerprint.in_(list(new)))
    for fingerprint in connection.scalars(known).all():
        del new[fingerprint]
    if new:
        added = insert(TRIALS).values(device_id=device_id_of(connection, device))
        connection.execute(added, list(new.values()))
    return len(new)


def step(connection: Connection, verdict: Verdict) -> dict[str, Any]:
    size = {name: getattr(verdict, name) for name in ("model", "batch", "tokens")}
    return size | {"device_id": device_id_of(connection, verdict.device)}


def put_verdict(connection: Connection, verdict: Verdict) -> None:
    row, key = rows.verdict_row(verdict), step(connection, verdict)
    connection.execute(delete(VERDICTS).filter_by(**key))
    connection.execute(insert(VERDICTS), row | key)


def merge_verdict(connection: Connection, reader: rows.Reader, verdict: Verdict) -> None:
    query = joined(VERDICTS).filter_by(**step(connection, verdict))
    ours = reader.verdicts(fetch(connection, query))
    if all(codec.moment(other.created) < codec.moment(verdict.created) for other in ours):
        put_verdict(connection, verdict)
