"""Groups a store's results by device, and works out the totals that the report shows."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import TypeVar

from autotune.backends.backend import Backend
from autotune.backends.device import Device
from autotune.families import staleness
from autotune.ops.problem import Problem, weights_of
from autotune.report import wording
from autotune.results import STOCK, Entry, State, Strategy, Trial, Verdict
from autotune.store.rows import trial_order

# Entries whose problems differ only in the size that varies, by rising size.
Series = tuple[Entry, ...]
T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True, slots=True)
class Saving:
    """One entry's calls in a workload."""

    entry: Entry
    calls: int

    @property
    def stock_us(self) -> float:
        return self.calls * self.entry.stock_us

    @property
    def saved_us(self) -> float:
        return self.calls * (self.entry.stock_us - self.entry.tuned_us)


@dataclass(frozen=True, slots=True)
class Estimate:
    """The time saved on a workload of `calls` calls, largest saving first."""

    savings: tuple[Saving, ...]
    calls: int


@dataclass(frozen=True, slots=True)
class Speed:
    """A verdict's tokens a second. `stale` says what has changed since, if anything has."""

    verdict: Verdict
    label: str
    stale: str | None

    @property
    def rates(self) -> dict[Strategy, float]:
        return dict(self.verdict.rates)

    @property
    def rate(self) -> float | None:
        return self.rates.get(self.verdict.way)

    @property
    def gain(self) -> float | None:
        stock = self.rates.get(Strategy.STOCK)
        return self.rate / stock if self.rate and stock else None


def ways(speeds: Sequence[Speed]) -> list[Strategy]:
    """List the strategies that were timed for any of these."""
    return [way for way in Strategy if any(way in speed.rates for speed in speeds)]


@dataclass(frozen=True, slots=True)
class Summary:
    """What the report says of one device.

    Attributes:
        current: Its entries that are not stale.
        stale: The others, each with its cause.
        failures: The newest failed trial of each problem, family and status, with their number.
    """

    device: Device
    here: bool
    speeds: tuple[Speed, ...]
    current: tuple[Entry, ...]
    stale: tuple[tuple[Entry, str], ...]
    failures: tuple[tuple[Trial, int], ...]

    @property
    def headlines(self) -> list[Speed]:
        """Pick each model's smallest step."""
        models = _grouped((s for s in self.speeds if s.rate and not s.stale), lambda s: s.label)
        return [speeds[0] for speeds in models.values()]

    @property
    def series(self) -> dict[str, list[Series]]:
        """Group the entries by operation, and then by all but their size."""
        groups = _grouped(self.current, lambda entry: weights_of(entry.problem))
        found = [tuple(sorted(group, key=lambda e: e.problem.size)) for group in groups.values()]
        return _grouped(found, lambda series: series[0].problem.operation)

    @property
    def faster(self) -> int:
        return sum(entry.config != STOCK for entry in self.current)

    @property
    def unconfirmed(self) -> int:
        return sum(entry.state is State.UNCONFIRMED for entry in self.current)

    @property
    def mean_speedup(self) -> float:
        return geometric_mean([entry.speedup for entry in self.current if entry.speedup] or [1])

    def estimate(self, workload: Mapping[Problem, int]) -> Estimate:
        # Another device's entries can be confirmed only there.
        used = (e for e in self.current if e.state is State.CONFIRMED or not self.here)
        return estimate(used, workload)


def estimate(entries: Iterable[Entry], workload: Mapping[Problem, int]) -> Estimate:
    """Work out the time that these entries save on a workload's calls."""
    calls: Counter[str] = Counter()
    for problem, count in workload.items():
        calls[problem.key] += count
    savings = [Saving(entry, calls[entry.problem.key]) for entry in entries]
    used = sorted((each for each in savings if each.calls), key=lambda each: -each.saved_us)
    return Estimate(tuple(used), calls.total())


def summarise(
    entries: Iterable[Entry],
    failures: Iterable[Trial],
    verdicts: Iterable[Verdict],
    backend: Backend,
) -> list[Summary]:
    """Summarise each device: this machine's first, and then those with the most entries."""
    stored = _grouped(entries, lambda entry: entry.device)
    failed = _grouped(failures, lambda trial: trial.device)
    raced = _grouped(verdicts, lambda verdict: verdict.device)
    summaries = [
        _summarise_device(
            device, backend, stored.get(device, ()), failed.get(device, ()), raced.get(device, ())
        )
        for device in dict.fromkeys((*stored, *raced, *failed))
    ]
    return sorted(summaries, key=lambda summary: (not summary.here, -len(summary.current)))


def _summarise_device(
    device: Device,
    backend: Backend,
    entries: Iterable[Entry],
    failures: Iterable[Trial],
    verdicts: Sequence[Verdict],
) -> Summary:
    here = device == backend.device
    current, stale = [], []
    for entry in entries:
        if staleness.state_of(entry, backend) is State.STALE:
            cause = staleness.why_stale(entry, backend) if here else None
            stale.append((entry, cause or "it was stored as stale"))
        else:
            current.append(entry)
    labels, change = wording.labels(verdicts), backend.environment.change_since
    speeds = [Speed(v, labels[v.model], change(v.environment) if here else None) for v in verdicts]
    newest_first = sorted(failures, key=trial_order, reverse=True)
    alike = _grouped(newest_first, lambda t: (t.problem.key, t.config.family, t.status))
    counted = tuple((group[0], len(group)) for group in alike.values())
    return Summary(device, here, tuple(speeds), tuple(current), tuple(stale), counted)


def best_of(entries: Sequence[Entry]) -> Entry:
    return max(entries, key=lambda entry: entry.speedup)


def longest(found: Sequence[Series], most: int) -> list[Series]:
    """Keep the series with the most sizes, in their own order."""
    ranked = sorted(range(len(found)), key=lambda i: (-len(found[i]), -best_of(found[i]).speedup))
    return [found[index] for index in sorted(ranked[:most])]


def _grouped(values: Iterable[T], key: Callable[[T], Key]) -> dict[Key, list[T]]:
    groups = defaultdict(list)
    for value in values:
        groups[key(value)].append(value)
    return dict(groups)
