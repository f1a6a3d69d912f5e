"""Makes SQLAlchemy engines for SQLite and PostgreSQL, and takes the writers' lock."""

import logging
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Engine, NullPool, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError

from autotune.store import sqlite_file, waiting
from autotune.store.rows import UnusableError

# The pool logs a traceback for whatever interrupts its closing of a connection, Ctrl-C included,
# and Python would print that for want of a handler.
logging.getLogger("sqlalchemy.pool").addHandler(logging.NullHandler())

_SCHEMES = ("postgresql", "postgres", "postgresql+psycopg")
# libpq's parameters, unless the URL gives them. Keepalives notice a server that has vanished.
_DEFAULTS = {"connect_timeout": "10", "keepalives_idle": "30", "keepalives_interval": "5"}
_ADVISORY_LOCK = int.from_bytes(b"autotune")


def for_file(path: Path, *, create: bool) -> Engine:
    """Make an engine with a connection for each transaction, which suits threads and forks."""
    sqlite_file.read(path, sqlite_file.check_integrity if create else lambda _: None)
    if create:
        path.parent.mkdir(parents=True, exist_ok=True)
    mode = "rwc" if create else "rw"
    return create_engine(
        "sqlite://", creator=lambda: sqlite_file.connect(path, mode), poolclass=NullPool
    )


def for_url(text: str) -> Engine:
    if text.partition("://")[0].lower() not in _SCHEMES:
        raise UnusableError("name a file, or a URL that starts with postgresql://")
    # Otherwise part of a password would be taken for the host, looked up and shown.
    if text.count("@") > 1 or "?" in text.rpartition("@")[0]:
        raise UnusableError("write @ as %40 and ? as %3F in a user name or password")
    try:
        url = make_url(f"postgresql+psycopg://{text.partition('://')[2]}")
        url = url.set(query={**_DEFAULTS, **url.query, "client_encoding": "utf8"})
        # At a stricter level a writer would not see what was written while it waited its turn.
        engine = create_engine(url, pool_pre_ping=True, isolation_level="READ COMMITTED")
    except (ArgumentError, ValueError):
        raise UnusableError("the URL is not postgresql://USER:PASSWORD@HOST:PORT/NAME") from None
    except ImportError:
        raise UnusableError(
            "PostgreSQL needs psycopg: install mlx-autotune with the extra `postgres`"
        ) from None
    event.listen(engine, "do_connect", _connect)
    event.listen(engine, "connect", _limit_waits)
    return engine


def _connect(dialect: object, record: object, arguments: Any, keywords: Any) -> Any:
    from autotune.store import postgres_connection

    return postgres_connection.Connection.connect(*arguments, **keywords)


def _limit_waits(connection: Any, _: object) -> None:
    """Have the server end a stopped writer's transaction before those behind it give up."""
    milliseconds = int(waiting.WRITE_SECONDS * 1000)
    connection.execute(f"SET lock_timeout = {milliseconds}")
    connection.execute(f"SET idle_in_transaction_session_timeout = {milliseconds * 4 // 5}")
    connection.commit()


def is_outage(error: DBAPIError) -> bool:
    """Tell whether a server dropped or refused the connection, so that a retry may work."""
    unconnected = isinstance(error, OperationalError) and error.statement is None
    return error.connection_invalidated or unconnected


def lock(connection: Connection, location: str) -> None:
    """Wait to be the only writer, until this transaction ends."""
    if connection.dialect.name == "sqlite":
        # Spilling would shut readers out for the rest of a long import, not just its commit.
        connection.exec_driver_sql("PRAGMA cache_spill = OFF")
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        return
    for _ in waiting.attempts(waiting.WRITE_SECONDS, f"another process to unlock {location}"):
        if connection.exec_driver_sql(
            f"SELECT pg_try_advisory_xact_lock({_ADVISORY_LOCK})"
        ).scalar():
            return
    raise UnusableError(waiting.LOCKED)
