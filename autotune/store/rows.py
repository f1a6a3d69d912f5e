"""Converts results to and from database rows, and recognises our databases.

Nothing here needs SQLAlchemy, so dispatch can use it.
"""

import hashlib
import json
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, TypeVar

from autotune.errors import AutotuneError, warn
from autotune.ops import registry
from autotune.ops.problem import Record
from autotune.results import Entry, Trial, Verdict
from autotune.store import codec

# The migrations in db/migrations. Readers take any of them, and a writer migrates to the last.
REVISIONS = ("0001", "0002", "0003")
# Every format has these, so that an older release can tell a newer file from a stranger's.
_OUR_TABLES = {"alembic_version", "devices", "winners", "trials"}
_OBJECTS = ("params", "rates", "limits")
OF_DEVICE = (
    "backend = :backend AND devices.name = :device "
    "AND architecture = :architecture AND cores = :cores"
)

Row = Mapping[str, Any]
Value = TypeVar("Value")


class UnusableError(Exception):
    """A database that cannot be used. Whoever knows its name turns this into an AutotuneError."""


def revision(tables: Collection[str], execute: Callable[[str], Iterable[Any]]) -> str | None:
    """Find a database's format, or None if it is empty. Raises for a foreign or newer one."""
    if not tables:
        return None
    if not _OUR_TABLES.issubset(tables):
        raise UnusableError("it holds another program's tables")
    found = [row[0] for row in execute("SELECT version_num FROM alembic_version")]
    if len(found) != 1:
        raise UnusableError("it is corrupt (its format is not recorded)")
    if found[0] not in REVISIONS:
        raise UnusableError(
            f"its format {reprlib.repr(found[0])} is newer than {REVISIONS[-1]!r}; "
            "upgrade mlx-autotune"
        )
    return str(found[0])


def query(table: str, *conditions: str) -> str:
    """Write the SQL for a table's rows with their devices, valid in every revision."""
    return (
        f"SELECT {table}.*, backend, devices.name AS device, architecture, cores "
        f"FROM devices JOIN {table} ON {table}.device_id = devices.id "
        f"WHERE {' AND '.join(conditions) or '1 = 1'}"
    )


def entry_row(entry: Entry) -> Record:
    """Make an entry's columns, but for its device's id."""
    return _measured(entry, codec.entry_to_record(entry), codec.entry_from_record)


def trial_row(trial: Trial) -> Record:
    """Make a trial's columns, with a fingerprint that equal trials share."""
    record = codec.trial_to_record(trial)
    fingerprint = hashlib.sha256(json.dumps(list(record.values())).encode()).hexdigest()[:32]
    return _measured(trial, record, codec.trial_from_record) | {"fingerprint": fingerprint}


def verdict_row(verdict: Verdict) -> Record:
    return _columns(verdict.name, codec.verdict_to_record(verdict), codec.verdict_from_record)


def _measured(result: Entry | Trial, record: Record, read: Callable[[Record], object]) -> Record:
    problem, described = result.problem, result.problem.to_record()
    own = {k: v for k, v in _columns(problem, record, read).items() if k not in described}
    named = {"operation": problem.operation, "problem_key": problem.key}
    return own | named | {"problem": json.dumps(described)}


def _columns(about: object, record: Record, read: Callable[[Record], object]) -> Record:
    """Turn a record into columns, and refuse one that could not be read back."""
    try:
        read(record)
    except AutotuneError as error:
        raise AutotuneError(f"cannot store the result for {about}: {error}") from None
    own = (pair for pair in record.items() if pair[0] not in codec.DEVICE + codec.RANGE)
    return {name: json.dumps(value) if name in _OBJECTS else value for name, value in own}


@dataclass(frozen=True)
class Reader:
    """Decodes one database's rows. It leaves out a row that it cannot read, and says so once."""

    location: str
    _reported: set[tuple[str, int]] = field(default_factory=set)

    def entries(self, rows: Iterable[Row]) -> list[Entry]:
        found = self.each("winners", rows, lambda row: _decode(row, codec.entry_from_record))
        return sorted(found, key=entry_order)

    def trials(self, rows: Iterable[Row]) -> list[Trial]:
        found = self.each("trials", rows, lambda row: _decode(row, codec.trial_from_record))
        return sorted(found, key=trial_order)

    def verdicts(self, rows: Iterable[Row]) -> list[Verdict]:
        found = self.each("verdicts", rows, lambda row: codec.verdict_from_record(_parsed(row)))
        return sorted(found, key=verdict_order)

    def each(self, table: str, rows: Iterable[Row], decode: Callable[[Row], Value]) -> list[Value]:
        """Decode rows in the order stored. An unknown operation's rows are passed over."""
        values, faults = [], []
        for row in sorted(rows, key=lambda row: row["id"]):
            if "operation" in row and row["operation"] not in registry.every():
                continue
            try:
                values.append(decode(row))
            except (ValueError, TypeError, KeyError, RecursionError) as error:
                if (table, row["id"]) not in self._reported:
                    self._reported.add((table, row["id"]))
                    faults.append(f"row {row['id']} of {table} cannot be read ({error})")
        if faults:
            rest = f", like {len(faults) - 1} more" if faults[1:] else ""
            warn(f"in {self.location}, {faults[0]} and is left out{rest}")
        return values


def _parsed(row: Row) -> Record:
    return {**row, **{name: json.loads(row[name]) for name in _OBJECTS if name in row}}


def _decode(row: Row, build: Callable[[Record], Any]) -> Any:
    if "problem" in row:
        described = json.loads(row["problem"])
    else:
        # Revision 0001 has a column for each field of a product.
        flags = {name: bool(row[name]) for name in ("bias", "residual")}
        described = flags | {"group": json.loads(row["group"])}
    result = build(_parsed(row) | described)
    if result.problem.key != row["problem_key"]:
        raise AutotuneError("its problem is not the one that it is stored under")
    return result


def _device_order(result: Entry | Verdict) -> tuple[Any, ...]:
    return tuple(codec.device_to_record(result.device).values())


def entry_order(entry: Entry) -> tuple[Any, ...]:
    """Sort by device and kind, then by the fixed sizes, and last by the one that varies."""
    problem = entry.problem
    fields = problem.to_record().items()
    fixed = [value for name, value in fields if type(value) is int and name != problem.size_field]
    operation = list(registry.every()).index(problem.operation)
    return (
        _device_order(entry),
        operation,
        problem.kind,
        fixed,
        problem.size,
        repr(entry.environment),
    )


def trial_order(trial: Trial) -> datetime:
    return codec.moment(trial.created)


def verdict_order(verdict: Verdict) -> tuple[Any, ...]:
    return (_device_order(verdict), verdict.name, verdict.key[1:], repr(verdict.environment))
