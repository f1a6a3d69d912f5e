"""Frozen values: where something was measured, and what came of it."""

from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from enum import StrEnum

from autotune.problem import Config, Problem


def now() -> str:
    """The time in UTC, as ISO 8601 text that sorts in order."""
    return datetime.now(UTC).isoformat(timespec="microseconds")


@dataclass(frozen=True, slots=True)
class Device:
    """A kind of chip. `backend` is "metal", "cuda" or "cpu"; `cores` is 0 when unknown."""

    backend: str
    name: str
    architecture: str
    cores: int

    def __str__(self) -> str:
        cores = f", {self.cores} cores" if self.cores else ""
        return f"{self.name} ({self.architecture}{cores})"


@dataclass(frozen=True, slots=True)
class Environment:
    """The software that a timing depends on. A field that does not apply is empty."""

    mlx: str
    os: str = ""
    driver: str = ""
    tf32: str = ""
    nax: str = ""
    blas: str = ""

    def change_since(self, earlier: "Environment") -> str | None:
        """The first difference from `earlier` in words, or None when there is none."""
        for name in (entry.name for entry in fields(self)):
            before, after = getattr(earlier, name), getattr(self, name)
            if before != after:
                return f"{name} changed from {before or 'none'} to {after or 'none'}"
        return None


class State(StrEnum):
    """Only confirmed winners dispatch. An unconfirmed one came from elsewhere."""

    CONFIRMED = "confirmed"
    UNCONFIRMED = "unconfirmed"
    STALE = "stale"


class Status(StrEnum):
    """How a trial ended."""

    OK = "ok"
    WRONG = "wrong"
    COMPILE = "compile"
    ERROR = "error"
    MEMORY = "memory"
    CRASH = "crash"
    TIMEOUT = "timeout"
    UNDER_FLOOR = "under_floor"


@dataclass(frozen=True, slots=True)
class Trial:
    """One candidate tried on one problem.

    Attributes:
        source: The digest of the family's source when it ran.
        time_us, stock_us: Times per product, taken interleaved; None if it was not timed.
        error: Relative error in norm against float64; None if it was not verified.
        detail: The cause of a failure.
    """

    device: Device
    environment: Environment
    problem: Problem
    config: Config
    source: str
    status: Status
    time_us: float | None = None
    stock_us: float | None = None
    error: float | None = None
    detail: str = ""
    created: str = field(default_factory=now)


@dataclass(frozen=True, slots=True)
class Winner:
    """The best way found to run a problem. A device has one for each `problem.key`.

    Attributes:
        config: `STOCK` when nothing beat MLX.
        source: The digest of the family's source when it was confirmed; empty for stock.
        speedup, low, high: Stock time over tuned time at `problem.m`, and its 95% interval.
        error: Relative error in norm against float64.
        scratch_bytes: Temporary memory per call, at the top of the M range.
        floor_us: The least time that the device's measured ceilings allow.
        bound: What limits the product: "memory", "compute" or "launch".
    """

    device: Device
    environment: Environment
    problem: Problem
    config: Config
    source: str
    state: State
    stock_us: float
    tuned_us: float
    speedup: float
    low: float
    high: float
    error: float = 0.0
    scratch_bytes: int = 0
    floor_us: float = 0.0
    bound: str = "memory"
    created: str = field(default_factory=now)
