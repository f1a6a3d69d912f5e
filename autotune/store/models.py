"""The tables. A change here needs a migration in db/migrations."""

from typing import Any, ClassVar

from sqlalchemy import BigInteger, Double, ForeignKey, Index, MetaData, Text, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column


class Base(DeclarativeBase):
    # A migration can alter a constraint on SQLite only if it has a name.
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s",
        }
    )
    type_annotation_map: ClassVar[dict[Any, Any]] = {str: Text, float: Double}


class DeviceRow(Base):
    __tablename__ = "devices"
    __table_args__ = (UniqueConstraint("backend", "name", "architecture", "cores"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    backend: Mapped[str]
    name: Mapped[str]
    architecture: Mapped[str]
    cores: Mapped[int]


class Measurement(Base):
    """The columns that winners and trials share. `group` and `params` hold JSON."""

    __abstract__ = True

    device_id: Mapped[int] = mapped_column(ForeignKey("devices.id"))
    problem_key: Mapped[str]
    m: Mapped[int]
    n: Mapped[int]
    k: Mapped[int]
    dtype: Mapped[str]
    layout: Mapped[str]
    bits: Mapped[int | None]
    group_size: Mapped[int | None]
    mode: Mapped[str | None]
    batch: Mapped[int]
    op: Mapped[str]
    bias: Mapped[bool]
    activation: Mapped[str | None]
    residual: Mapped[bool]
    group: Mapped[str]
    precision: Mapped[str]
    kernel: Mapped[str]
    params: Mapped[str]
    source: Mapped[str]
    mlx: Mapped[str]
    os: Mapped[str]
    driver: Mapped[str]
    tf32: Mapped[str]
    nax: Mapped[str]
    blas: Mapped[str]
    created: Mapped[str]


class WinnerRow(Measurement):
    __tablename__ = "winners"
    __table_args__ = (UniqueConstraint("device_id", "problem_key"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    m_low: Mapped[int]
    m_high: Mapped[int]
    state: Mapped[str]
    speedup: Mapped[float]
    low: Mapped[float]
    high: Mapped[float]
    stock_us: Mapped[float]
    tuned_us: Mapped[float]
    floor_us: Mapped[float]
    error: Mapped[float]
    scratch_bytes: Mapped[int] = mapped_column(BigInteger)
    bound: Mapped[str]


class TrialRow(Measurement):
    __tablename__ = "trials"
    __table_args__ = (
        UniqueConstraint("fingerprint"),
        Index("ix_trials_problem", "device_id", "problem_key"),
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    fingerprint: Mapped[str]
    status: Mapped[str]
    time_us: Mapped[float | None]
    stock_us: Mapped[float | None]
    error: Mapped[float | None]
    detail: Mapped[str]


class JobRow(Base):
    """A job of the service. `effort`, `problems` and `results` hold JSON."""

    __tablename__ = "jobs"

    id: Mapped[int] = mapped_column(primary_key=True)
    device_id: Mapped[int] = mapped_column(ForeignKey("devices.id"))
    state: Mapped[str]
    effort: Mapped[str]
    problems: Mapped[str]
    results: Mapped[str]
    note: Mapped[str]
    runner: Mapped[str]
    created: Mapped[str]
    attempts: Mapped[int]
    due: Mapped[float]
