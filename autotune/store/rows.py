"""Winners and trials as database rows, and how to tell our tables from others'.

Nothing here needs SQLAlchemy, so dispatch can use it.
"""

import hashlib
import json
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import datetime
from typing import Any, TypeVar

from autotune.errors import AutotuneError
from autotune.ops.problem import Problem
from autotune.results import Entry, Trial
from autotune.store import fields, records
from autotune.store.records import Record

# The newest migration in db/migrations.
REVISION = "0001"
REVISION_QUERY = "SELECT version_num FROM alembic_version"
# Every format has these, so that an older release can tell a newer file from a stranger's.
_OUR_TABLES = {"alembic_version", "devices", "winners", "trials"}

Stored = TypeVar("Stored", Entry, Trial)


class UnusableError(Exception):
    """A database that cannot be used. Whoever knows its name turns this into an AutotuneError."""


def is_set_up(tables: Collection[str], query: Callable[[str], Iterable[Any]]) -> bool:
    """Whether a database holds our tables, or nothing yet. Anything else is refused."""
    if not tables:
        return False
    if not _OUR_TABLES.issubset(tables):
        raise UnusableError("it holds another program's tables")
    found = [row[0] for row in query(REVISION_QUERY)]
    if len(found) != 1:
        raise UnusableError("it is corrupt (its format is not recorded)")
    if found != [REVISION]:
        raise UnusableError(
            f"its format {reprlib.repr(found[0])} is newer than {REVISION!r}; upgrade mlx-autotune"
        )
    return True


def problem_key(problem: Problem) -> str:
    return problem.key


def winner_row(winner: Entry) -> Record:
    """The columns of a winner, but for its device's id."""
    return _row(winner, records.winner_to_dict(winner), fields.WINNER)


def trial_row(trial: Trial) -> Record:
    """The columns of a trial, but for its device's id. Equal trials have one fingerprint."""
    record = records.trial_to_dict(trial)
    fingerprint = hashlib.sha256(json.dumps(list(record.values())).encode()).hexdigest()[:32]
    return _row(trial, record, fields.TRIAL) | {"fingerprint": fingerprint}


def _row(entry: Entry | Trial, record: Record, rules: Mapping[str, fields.Rule]) -> Record:
    try:
        fields.check(record, rules)
    except AutotuneError as error:
        raise AutotuneError(f"cannot store the result for {entry.problem}: {error}") from None
    for name in fields.DEVICE:
        del record[name]
    record["problem_key"] = problem_key(entry.problem)
    record["params"] = json.dumps(record["params"])
    record["group"] = json.dumps(record["group"])
    return record


def winners_of(rows: Iterable[Mapping[Any, Any]]) -> list[Entry]:
    """The winners in rows that were joined to their devices, in order."""
    return sorted((_entry(row, records.winner_from_dict) for row in rows), key=winner_order)


def trials_of(rows: Iterable[Mapping[Any, Any]]) -> list[Trial]:
    """The trials in rows that were joined to their devices, oldest first."""
    return sorted((_entry(row, records.trial_from_dict) for row in rows), key=trial_order)


def _entry(row: Mapping[Any, Any], build: Callable[[Record], Stored]) -> Stored:
    record = dict(row)
    try:
        record.update({name: json.loads(record[name]) for name in ("params", "group")})
        record.update({name: bool(record[name]) for name in ("bias", "residual")})
        return build(record)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise UnusableError(f"it is corrupt (in one row, {error})") from None


def winner_order(winner: Entry) -> tuple[Any, ...]:
    device, problem = winner.device, winner.problem
    chip = (device.backend, device.name, device.architecture, device.cores)
    return (*chip, problem.kind, problem.n, problem.k, problem.m)


def trial_order(trial: Trial) -> datetime:
    return fields.moment(trial.created)
