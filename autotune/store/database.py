"""The store: devices, winners and every trial, in a SQLite file or in PostgreSQL."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self, TypeAlias

from sqlalchemy import Connection, Engine, Select, delete, insert, inspect, select
from sqlalchemy.exc import SQLAlchemyError

from autotune import locations
from autotune.backends.device import Device
from autotune.errors import AutotuneError
from autotune.ops.problem import Problem
from autotune.results import Entry, Status, Trial
from autotune.store import engines, rows, sqlite_file
from autotune.store.location import is_url, printable
from autotune.store.merging import MergeReport, supersedes
from autotune.store.models import DeviceRow, Measurement, TrialRow, WinnerRow

__all__ = ["MergeReport", "Store", "open_store", "supersedes"]

# Rows for one statement: under the 999 variables that every SQLite allows.
_CHUNK = 900

Query: TypeAlias = "Select[*tuple[Any, ...]]"


def open_store(location: str | Path | None = None, *, create: bool = True) -> "Store":
    """The store at a path or a postgresql:// URL; by default, the user's.

    With `create` it is made or migrated, and proved writable. Without, it is only for reading,
    and a missing file is an empty store.
    """
    text = str(location or locations.database())
    name = printable(text)
    with _explained(name):
        if is_url(text):
            store = Store(engines.for_url(text.strip()), name, None, writable=create)
        else:
            path = _expanded(text)
            store = Store(engines.for_file(path, create=create), str(path), path, writable=create)
    try:
        store._prepare()
    except BaseException:
        store.close()
        raise
    return store


class Store:
    """An open database. Each method is one transaction, and any thread may call it.

    Attributes:
        location: Its name, without any password.
        path: Its file, or None for a server.
    """

    def __init__(self, engine: Engine, location: str, path: Path | None, *, writable: bool) -> None:
        self.location = location
        self.path = path
        self._engine = engine
        self._writable = writable

    def __repr__(self) -> str:
        return f"Store({self.location!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._engine.dispose()

    def add_trial(self, trial: Trial) -> None:
        self.merge((), [trial])

    def trials(self, device: Device | None = None, problem: Problem | None = None) -> list[Trial]:
        """Trials, oldest first. `problem` matches every M of its range."""
        with self.reading(_matching(TrialRow, device, problem).order_by(TrialRow.id)) as found:
            return rows.trials_of(found)

    def failures(self) -> list[Trial]:
        """The trials of every device that did not end well, oldest first."""
        query = _matching(TrialRow, None, None).where(TrialRow.status != Status.OK.value)
        with self.reading(query) as found:
            return rows.trials_of(found)

    def put_entry(self, winner: Entry) -> None:
        """Store `winner` in place of any other for its device and `problem.key`."""
        with self.writing() as connection:
            _put_winners(connection, device_id_of(connection, winner.device), [winner])

    def entry(self, device: Device, problem: Problem) -> Entry | None:
        with self.reading(_matching(WinnerRow, device, problem)) as found:
            return next(iter(rows.winners_of(found)), None)

    def entries(self, device: Device | None = None) -> list[Entry]:
        """Winners in every state, ordered by device, kind, N, K and M."""
        with self.reading(_matching(WinnerRow, device, None)) as found:
            return rows.winners_of(found)

    def merge(self, winners: Iterable[Entry], trials: Iterable[Trial] = ()) -> MergeReport:
        """Store each winner that `supersedes` the present one, and each new trial; or nothing."""
        by_device: dict[Device, list[Entry]] = defaultdict(list)
        for winner in winners:
            by_device[winner.device].append(winner)
        counts: Counter[str] = Counter()
        with self.writing() as connection:
            for device, incoming in by_device.items():
                for chunk in _chunks(incoming):
                    counts += _merge_winners(connection, device_id_of(connection, device), chunk)
            for batch in _chunks(list(trials)):
                counts["trials_added"] += _add_trials(connection, batch)
        return MergeReport(**counts)

    def _prepare(self) -> None:
        if not self._writable:
            with self.reading(select(DeviceRow).limit(0)):
                return
        with self.writing() as connection:
            if not _is_set_up(connection):
                # Importing Alembic takes longer than most commands do.
                from autotune.store import migrations

                migrations.upgrade(connection)
                return
            # A write that is taken back proves the right to write, and changes no byte.
            connection.exec_driver_sql("DELETE FROM alembic_version")
            connection.rollback()

    @contextmanager
    def reading(self, query: Query) -> Iterator[Iterable[dict[str, Any]]]:
        """The query's rows; none from a store that is not set up yet."""
        with _explained(self.location):
            if self.path and not sqlite_file.exists(self.path):
                yield ()
                return
            with self._engine.connect() as connection:
                if not _is_set_up(connection):
                    yield ()
                    return
                # Fetching all at once frees the file for writers while the rows are decoded.
                found = fetch(connection, query)
            yield found

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """One transaction, as the only writer."""
        if not self._writable:
            raise AutotuneError(f"the database {self.location} was opened only for reading")
        with _explained(self.location), self._engine.connect() as connection:
            engines.lock(connection)
            # A newer release may have migrated it since it was opened.
            _is_set_up(connection)
            yield connection
            connection.commit()


@contextmanager
def _explained(location: str) -> Iterator[None]:
    try:
        yield
    except (SQLAlchemyError, *sqlite_file.FAULTS) as error:
        raise sqlite_file.failure(location, getattr(error, "orig", None) or error) from None


def _expanded(text: str) -> Path:
    try:
        return Path(text).expanduser().absolute()
    except RuntimeError:
        raise rows.UnusableError("there is no such home folder") from None


def _is_set_up(connection: Connection) -> bool:
    return rows.is_set_up(inspect(connection).get_table_names(), connection.exec_driver_sql)


def _chunks(entries: Sequence[rows.Stored]) -> Iterator[Sequence[rows.Stored]]:
    return (entries[start : start + _CHUNK] for start in range(0, len(entries), _CHUNK))


def fetch(connection: Connection, query: Query) -> Iterator[dict[str, Any]]:
    result = connection.execute(query)
    names = list(result.keys())
    return (dict(zip(names, row, strict=True)) for row in result.all())


def _matching(table: type[Measurement], device: Device | None, problem: Problem | None) -> Query:
    chip = (DeviceRow.backend, DeviceRow.name.label("device"), DeviceRow.architecture)
    query = select(table, *chip, DeviceRow.cores).join_from(table, DeviceRow)
    if device:
        query = query.filter_by(**asdict(device))
    return query.where(table.problem_key == rows.problem_key(problem)) if problem else query


def device_id_of(connection: Connection, device: Device) -> int:
    columns = asdict(device)
    found = connection.scalar(select(DeviceRow.id).filter_by(**columns))
    if found is None:
        connection.execute(insert(DeviceRow), columns)
        return device_id_of(connection, device)
    return found


def _put_winners(connection: Connection, device_id: int, winners: Iterable[Entry]) -> None:
    values = [dict(rows.winner_row(winner), device_id=device_id) for winner in winners]
    keys = [str(row["problem_key"]) for row in values]
    connection.execute(delete(WinnerRow).where(*_among(device_id, keys)))
    connection.execute(insert(WinnerRow), values)


def _among(device_id: int, keys: list[str]) -> tuple[Any, ...]:
    return WinnerRow.device_id == device_id, WinnerRow.problem_key.in_(keys)


def _merge_winners(
    connection: Connection, device_id: int, winners: Sequence[Entry]
) -> Counter[str]:
    keys = [rows.problem_key(winner.problem) for winner in winners]
    query = _matching(WinnerRow, None, None).where(*_among(device_id, keys))
    best = {rows.problem_key(w.problem): w for w in rows.winners_of(fetch(connection, query))}
    counts: Counter[str] = Counter()
    changed = {}
    for key, winner in zip(keys, winners, strict=True):
        if supersedes(winner, best.get(key)):
            counts["replaced" if key in best else "added"] += 1
            best[key] = changed[key] = winner
        else:
            counts["kept"] += 1
    if changed:
        _put_winners(connection, device_id, changed.values())
    return counts


def _add_trials(connection: Connection, trials: Sequence[Trial]) -> int:
    ids: dict[Device, int] = {}
    new = {}
    for trial in trials:
        row = rows.trial_row(trial)
        if trial.device not in ids:
            ids[trial.device] = device_id_of(connection, trial.device)
        new[row["fingerprint"]] = row | {"device_id": ids[trial.device]}
    known = select(TrialRow.fingerprint).where(TrialRow.fingerprint.in_(list(new)))
    for fingerprint in connection.scalars(known).all():
        del new[fingerprint]
    if new:
        connection.execute(insert(TrialRow), list(new.values()))
    return len(new)
