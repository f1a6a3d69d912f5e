"""What the report says of each device, as plain values."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean

from autotune.backends.backend import Backend
from autotune.backends.device import Device
from autotune.families import staleness
from autotune.ops.problem import Problem
from autotune.results import STOCK, Entry, State, Trial
from autotune.store.rows import trial_order

# The winners of one weight shape and kind, by rising M.
Series = tuple[Entry, ...]


@dataclass(frozen=True, slots=True)
class Saving:
    """One winner's calls in a workload."""

    winner: Entry
    calls: int

    @property
    def stock_us(self) -> float:
        return self.calls * self.winner.stock_us

    @property
    def saved_us(self) -> float:
        return self.calls * (self.winner.stock_us - self.winner.tuned_us)


@dataclass(frozen=True, slots=True)
class Estimate:
    """The time saved on a workload of `calls` products, largest saving first."""

    savings: tuple[Saving, ...]
    calls: int

    @property
    def covered(self) -> int:
        return sum(saving.calls for saving in self.savings)

    @property
    def stock_us(self) -> float:
        return sum(saving.stock_us for saving in self.savings)

    @property
    def saved_us(self) -> float:
        return sum(saving.saved_us for saving in self.savings)


@dataclass(frozen=True, slots=True)
class Summary:
    """One device.

    Attributes:
        current: Its winners that are not stale.
        stale: The others, each with its cause.
        failures: The newest failed trial of each problem, family and status, with their number.
    """

    device: Device
    here: bool
    current: tuple[Entry, ...]
    stale: tuple[tuple[Entry, str], ...]
    failures: tuple[tuple[Trial, int], ...]
    estimate: Estimate | None

    @property
    def faster(self) -> int:
        return sum(winner.config != STOCK for winner in self.current)

    @property
    def unconfirmed(self) -> int:
        return sum(winner.state is State.UNCONFIRMED for winner in self.current)

    @property
    def mean_speedup(self) -> float:
        return geometric_mean([w.speedup for w in self.current if w.speedup] or [1])


def summarise(
    winners: Iterable[Entry],
    failures: Iterable[Trial],
    backend: Backend,
    workload: Mapping[Problem, int] | None,
) -> list[Summary]:
    """This machine's device comes first, and then those with the most winners."""
    found: dict[Device, tuple[list[Entry], list[Trial]]] = defaultdict(lambda: ([], []))
    for winner in winners:
        found[winner.device][0].append(replace(winner, state=staleness.state_of(winner, backend)))
    for trial in failures:
        found[trial.device][1].append(trial)
    summaries = []
    for device, (entries, trials) in found.items():
        here = device == backend.device
        current = tuple(winner for winner in entries if winner.state is not State.STALE)
        stale = tuple(
            (winner, (here and staleness.why_stale(winner, backend)) or "it was stored as stale")
            for winner in entries
            if winner.state is State.STALE
        )
        # Another device's entries can be confirmed only there.
        used = [winner for winner in current if winner.state is State.CONFIRMED or not here]
        estimate = _estimate(used, workload) if workload else None
        summaries.append(Summary(device, here, current, stale, _grouped(trials), estimate))
    return sorted(summaries, key=lambda summary: (not summary.here, -len(summary.current)))


def series_of(winners: Iterable[Entry]) -> list[Series]:
    groups: dict[Problem, list[Entry]] = defaultdict(list)
    for winner in winners:
        groups[replace(winner.problem, m=1)].append(winner)
    return [tuple(sorted(group, key=lambda w: w.problem.m)) for group in groups.values()]


def best_of(winners: Sequence[Entry]) -> Entry:
    return max(winners, key=lambda winner: winner.speedup)


def _estimate(winners: Iterable[Entry], workload: Mapping[Problem, int]) -> Estimate:
    calls: dict[Problem, int] = defaultdict(int)
    for problem, count in workload.items():
        calls[problem.key] += count
    savings = [Saving(w, calls[w.problem.key]) for w in winners if w.problem.key in calls]
    return Estimate(tuple(sorted(savings, key=lambda s: -s.saved_us)), sum(workload.values()))


def _grouped(trials: Iterable[Trial]) -> tuple[tuple[Trial, int], ...]:
    groups: dict[object, list[Trial]] = defaultdict(list)
    for trial in sorted(trials, key=trial_order, reverse=True):
        groups[trial.problem.key, trial.config.family, trial.status].append(trial)
    return tuple((group[0], len(group)) for group in groups.values())
