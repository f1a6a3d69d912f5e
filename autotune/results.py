"""Defines what tuning produces: configs, trials, entries and verdicts, as frozen values."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Literal, Self, get_args

from autotune.backends.device import Device, Environment
from autotune.ops.problem import Problem


def now() -> str:
    """Give the time in UTC, as ISO 8601 text that sorts in order."""
    return datetime.now(UTC).isoformat(timespec="microseconds")


@dataclass(frozen=True, slots=True)
class Config:
    """A family's name and one point of its space. It holds integers, never source code."""

    family: str
    items: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, family: str, params: Mapping[str, int]) -> Self:
        return cls(family, tuple(sorted(params.items())))

    @property
    def params(self) -> dict[str, int]:
        return dict(self.items)

    def __str__(self) -> str:
        return " ".join([self.family, *(f"{name}={value}" for name, value in self.items)])


STOCK = Config("stock")


class State(StrEnum):
    """Whether an entry may be used. Only a confirmed one is; an unconfirmed one was imported."""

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
        source: The digest of what the config would run, when it ran.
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
class Entry:
    """The best way found to run a problem. Each environment has one for each `key`.

    Attributes:
        config: `STOCK` when nothing beat MLX.
        source: The digest of what the config ran when it was confirmed; empty for stock.
        speedup, low, high: Stock time over tuned time at the problem's size, and its 95% interval.
        error: Relative error in norm against float64.
        scratch_bytes: Temporary memory per call, at the top of the M range.
        floor_us: The time that the device's measured ceilings predict.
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

    @property
    def key(self) -> tuple[Device, str]:
        return self.device, self.problem.key


class Strategy(StrEnum):
    """How a model's steps are run. `graph` is a replay whose launches run as a CUDA graph."""

    STOCK = "stock"
    TUNED = "tuned"
    REPLAY = "replay"
    GRAPH = "graph"

    @property
    def replays(self) -> bool:
        return self in (Strategy.REPLAY, Strategy.GRAPH)


# The environment variables that a verdict may set: MLX's limits on one command buffer.
Limit = Literal["MLX_MAX_OPS_PER_BUFFER", "MLX_MAX_MB_PER_BUFFER"]
LIMITS: tuple[str, ...] = get_args(Limit)


@dataclass(frozen=True, slots=True)
class Verdict:
    """The fastest way to run one model's steps of one size. Each environment has one per `key`.

    Attributes:
        model: A digest of the model's architecture, shapes and formats.
        name: What the user called it, then its architecture and format in parentheses.
        batch, tokens: The step's sequences, and its tokens in each.
        rates: Tokens a second of each way that was raced.
        limits: Each of `LIMITS` that was raced, with the value that won, or 0 for MLX's own.
        context: The cached tokens at which it was raced; 0 if that was not recorded.
    """

    device: Device
    environment: Environment
    model: str
    name: str
    batch: int
    tokens: int
    way: Strategy
    rates: tuple[tuple[Strategy, float], ...]
    created: str = field(default_factory=now)
    limits: tuple[tuple[str, int], ...] = ()
    context: int = 0

    @property
    def given_name(self) -> str:
        """What the user called the model, as a command would name it."""
        return re.sub(r" \(\w+, [\w-]+\)$", "", self.name)

    @property
    def key(self) -> tuple[Device, str, int, int, int]:
        return self.device, self.model, self.batch, self.tokens, self.context
