"""Stores entries, verdicts and every trial, in a SQLite file or in PostgreSQL."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self, TypeVar

import sqlalchemy as sa
from sqlalchemy import Connection, Engine, select
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from autotune import locations
from autotune.backends.device import Device, Environment
from autotune.errors import AutotuneError
from autotune.locations import is_url, printable
from autotune.ops.problem import Problem
from autotune.results import Entry, Status, Trial, Verdict
from autotune.store import engines, rows, schema, sqlite_file, statements, waiting
from autotune.store.merging import MergeReport, seen_from
from autotune.store.schema import DEVICES, ENTRIES, TRIALS, VERDICTS

T = TypeVar("T")


def open_store(
    location: str | Path | None = None, *, create: bool = True, reconnect: bool = True
) -> "Store":
    """Open the store at a path or a postgresql:// URL; by default, the user's.

    With `create` it is made or migrated, and proved writable. Without, it is only for reading,
    and a missing file is an empty store. With `reconnect`, it waits out a server's restart.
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
        if create:
            store.write(_prove_writable)
        else:
            store.read("devices", select(DEVICES).limit(0))
    except BaseException:
        store.close()
        raise
    store.reconnect = reconnect and not store.path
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
        self.reader = rows.Reader(location)
        self.reconnect = False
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

    def trials(self, device: Device | None = None, problem: Problem | None = None) -> list[Trial]:
        """Read trials, oldest first. `problem` matches every size in its range."""
        query = statements.matching(TRIALS, device, *([problem.key] if problem else []))
        return self.reader.trials(self.read("trials", query))

    def failures(self) -> list[Trial]:
        """Read the trials of every device that did not end well, oldest first."""
        query = sa.text(rows.query("trials", f"status != '{Status.OK}'"))
        return self.reader.trials(self.read("trials", query))

    def put_entry(self, entry: Entry) -> None:
        """Store `entry` in place of any other with its key and environment."""
        self.write(lambda connection: statements.put(connection, [entry]))

    def entry(
        self, device: Device, problem: Problem, environment: Environment | None = None
    ) -> Entry | None:
        """Read the one of `entries` that serves this problem."""
        found = self.read("winners", statements.matching(ENTRIES, device, problem.key))
        return next(iter(seen_from(environment, self.reader.entries(found))), None)

    def entries(
        self, device: Device | None = None, environment: Environment | None = None
    ) -> list[Entry]:
        """Read one entry for each key, as seen from an environment; by default, this one."""
        return seen_from(environment, self.all_entries(device))

    def all_entries(self, device: Device | None = None) -> list[Entry]:
        """Read the entries of every environment, ordered by device, kind and size."""
        return self.reader.entries(self.read("winners", statements.matching(ENTRIES, device)))

    def put_verdict(self, verdict: Verdict) -> None:
        """Store `verdict` in place of any other with its key and environment."""
        self.write(lambda connection: statements.put(connection, [verdict]))

    def verdicts(
        self, device: Device | None = None, environment: Environment | None = None
    ) -> list[Verdict]:
        """Read one verdict for each key, as seen from an environment; by default, this one."""
        return seen_from(environment, self.all_verdicts(device))

    def all_verdicts(self, device: Device | None = None) -> list[Verdict]:
        """Read the verdicts of every environment, ordered by device, name and size of step."""
        return self.reader.verdicts(self.read("verdicts", statements.matching(VERDICTS, device)))

    def operations(self) -> set[str]:
        """Name the operations that have an entry, whether this release knows them or not."""
        query = select(ENTRIES.c.operation).distinct()
        # The column came with the table of verdicts.
        return {row["operation"] for row in self.read("verdicts", query)}

    def delete(
        self, entries: Iterable[Entry], verdicts: Iterable[Verdict] = (), *, trials: bool = False
    ) -> None:
        """Remove these, and with `trials` those of their problems that no entry is left for."""
        by_device, decided = statements.by_device(entries), statements.by_device(verdicts)

        def work(connection: Connection) -> None:
            for device, chunk in by_device:
                statements.remove(connection, chunk)
                if trials:
                    statements.remove_trials(connection, device, chunk)
            for _, steps in decided:
                statements.remove(connection, steps)

        self.write(work)

    def merge(
        self,
        entries: Iterable[Entry],
        trials: Iterable[Trial] = (),
        verdicts: Iterable[Verdict] = (),
    ) -> MergeReport:
        """Store each entry that `supersedes` ours, each new trial and each later verdict."""
        by_device, decided = statements.by_device(entries), statements.by_device(verdicts)
        history = statements.by_device(trials)

        def work(connection: Connection) -> MergeReport:
            counts: Counter[str] = Counter()
            for _, chunk in by_device:
                counts += statements.merge(connection, self.reader, chunk)
            for device, batch in history:
                counts["trials_added"] += statements.add_trials(connection, device, batch)
            for _, steps in decided:
                statements.merge(connection, self.reader, steps)
            return MergeReport(**counts)

        return self.write(work)

    def read(self, table: str, query: sa.Executable) -> list[rows.Row]:
        """Run a query. A store that lacks the table so far gives no rows."""

        def work(connection: Connection) -> list[rows.Row]:
            tables = sa.inspect(connection).get_table_names()
            rows.revision(tables, connection.exec_driver_sql)
            return statements.fetch(connection, query) if table in tables else []

        with _explained(self.location):
            return [] if self.path and not sqlite_file.exists(self.path) else self._connected(work)

    def write(self, work: Callable[[Connection], T]) -> T:
        """Do `work` in one transaction, as the only writer. After an outage it is done again."""
        if not self._writable:
            raise AutotuneError(f"the database {self.location} was opened only for reading")

        def transaction(connection: Connection) -> T:
            engines.lock(connection, self.location)
            tables = sa.inspect(connection).get_table_names()
            if rows.revision(tables, connection.exec_driver_sql) != rows.REVISIONS[-1]:
                (schema.upgrade if tables else schema.create)(connection)
                connection.commit()
                return transaction(connection)
            result = work(connection)
            connection.commit()
            return result

        with _explained(self.location):
            return self._connected(transaction)

    def _connected(self, work: Callable[[Connection], T]) -> T:
        seconds = waiting.RECONNECT_SECONDS if self.reconnect else 0
        retries = waiting.attempts(seconds, f"the database {self.location} to answer", pause=0.5)
        while True:
            try:
                with self._engine.connect() as connection:
                    return work(connection)
            except DBAPIError as error:
                if not engines.is_outage(error) or next(retries):
                    raise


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


def _prove_writable(connection: Connection) -> None:
    """Write and roll back, which fails on a read-only database and changes no byte."""
    connection.exec_driver_sql("DELETE FROM alembic_version")
    connection.rollback()
