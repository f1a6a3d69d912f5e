"""Defines the tables. A change here, or to the fields in codec.py, needs a migration."""

import threading
from typing import Any

import msgspec.inspect as types
import sqlalchemy as sa

from autotune import locations
from autotune.ops.problem import LARGEST_SIZE
from autotune.store import codec, rows

# A migration can alter a constraint on SQLite only if it has a name.
METADATA = sa.MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s",
    }
)
# Alembic keeps the running migration in module-level state.
_MIGRATING = threading.Lock()


def _columns(kind: Any, names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names.split()]


def _column(name: str, kind: types.Type, nullable: bool = False) -> sa.Column[Any]:
    match kind:
        case types.Metadata():
            return _column(name, kind.type, nullable)
        case types.UnionType():
            return _column(name, kind.types[0], nullable=True)
        case types.IntType():
            wide = (kind.le or 0) > LARGEST_SIZE
            return sa.Column(name, sa.BigInteger if wide else sa.Integer, nullable=nullable)
    stored = sa.Double if isinstance(kind, types.FloatType) else sa.Text
    return sa.Column(name, stored, nullable=nullable)


def _fields(struct: type[codec.Origin]) -> list[sa.Column[Any]]:
    """Make a column for each stored field. An object is kept as JSON text."""
    described: Any = types.type_info(struct)
    derived = codec.DEVICE + codec.RANGE
    return [_column(f.name, f.type) for f in described.fields if f.name not in derived]


def _of_a_device(name: str, *parts: Any) -> sa.Table:
    number = sa.Column("id", sa.Integer, primary_key=True)
    device = sa.Column("device_id", sa.Integer, sa.ForeignKey("devices.id"), nullable=False)
    return sa.Table(name, METADATA, number, device, *parts)


_ENTRY_KEY = ("device_id", "problem_key", *codec.ENVIRONMENT)
_VERDICT_KEY = ("device_id", "model", "batch", "tokens", "context", *codec.ENVIRONMENT)

DEVICES = sa.Table(
    "devices",
    METADATA,
    sa.Column("id", sa.Integer, primary_key=True),
    *_columns(sa.Text, "backend name architecture"),
    *_columns(sa.Integer, "cores"),
    sa.UniqueConstraint("backend", "name", "architecture", "cores"),
)
ENTRIES = _of_a_device(
    "winners",
    *_columns(sa.Text, "operation problem_key problem"),
    *_fields(codec.EntryFields),
    sa.UniqueConstraint(*_ENTRY_KEY),
)
TRIALS = _of_a_device(
    "trials",
    *_columns(sa.Text, "operation problem_key problem fingerprint"),
    *_fields(codec.TrialFields),
    sa.UniqueConstraint("fingerprint"),
    sa.Index("ix_trials_problem", "device_id", "problem_key"),
)
VERDICTS = _of_a_device(
    "verdicts",
    *_fields(codec.VerdictFields),
    sa.UniqueConstraint(*_VERDICT_KEY),
)
JOBS = _of_a_device(
    "jobs",
    *_columns(sa.Text, "state effort problems results note runner created"),
    *_columns(sa.Integer, "attempts"),
    *_columns(sa.Double, "due"),
)
# The columns that tell one row from another.
KEYS = {ENTRIES: _ENTRY_KEY, VERDICTS: _VERDICT_KEY}


def create(connection: sa.Connection) -> None:
    """Give an empty database the newest format, in a tenth of the time that migrating takes."""
    METADATA.create_all(connection, checkfirst=False)
    number = sa.Column("version_num", sa.String(32), nullable=False)
    key = sa.PrimaryKeyConstraint("version_num", name="alembic_version_pkc")
    version = sa.Table("alembic_version", sa.MetaData(), number, key)
    version.create(connection)
    connection.execute(version.insert().values(version_num=rows.REVISIONS[-1]))


def upgrade(connection: sa.Connection) -> None:
    """Migrate within the caller's transaction, so that a killed process leaves no half."""
    # Importing Alembic takes longer than most commands do.
    from alembic import command, config

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(locations.DB / "migrations").replace("%", "%%"))
    with _MIGRATING:
        command.upgrade(settings, "head")
