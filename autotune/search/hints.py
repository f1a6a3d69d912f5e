"""Suggests configs to try first, from similar problems, similar chips and shipped results."""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from math import inf
from operator import attrgetter

from autotune import locations
from autotune.backends.device import Device, Environment
from autotune.measure.harness import Harness
from autotune.ops.norm import without_offset
from autotune.ops.problem import Problem, weights_of
from autotune.results import STOCK, Config, Entry, State, Trial
from autotune.search import order
from autotune.search.study import Study
from autotune.store.database import Store
from autotune.store.exchange import read_export

_MOST_HINTS = 6
_NEAREST_ENTRIES = 12
_RUNNERS_UP = 3
# The ranking shifts within a band, but nothing makes up a factor of two.
_HOPELESS = 2.0


class History:
    """Indexes what a store knows of one device. What a run finds is added as it is found.

    Attributes:
        elsewhere: The winners of other chips with the same back end.
    """

    def __init__(
        self, store: Store, device: Device, environment: Environment | None = None
    ) -> None:
        self.device, self._environment, self._store = device, environment, store
        self.entries: dict[str, Entry] = {}
        self.elsewhere: list[Entry] = []
        self._by_weights: dict[Hashable, dict[str, Entry]] = defaultdict(dict)
        self._trials: dict[str, list[Trial]] = {}
        for entry in store.entries(None, environment):
            if entry.device == self.device:
                self.add(entry)
            elif is_hint(entry, self.device):
                self.elsewhere.append(entry)

    def add(self, entry: Entry) -> None:
        key = entry.problem.key
        self.entries[key] = self._by_weights[weights_of(entry.problem)][key] = entry

    def add_trials(self, problem: Problem, trials: tuple[Trial, ...]) -> None:
        self._trials.get(problem.key, []).extend(trials)

    def refresh(self, problem: Problem) -> None:
        """Read one problem again, which another tuner may have reached first."""
        self._trials.pop(problem.key, None)
        if entry := self._store.entry(self.device, problem, self._environment):
            self.add(entry)

    def trials(self, problem: Problem) -> list[Trial]:
        if problem.key not in self._trials:
            self._trials[problem.key] = self._store.trials(self.device, problem)
        return self._trials[problem.key]

    def neighbours(self, problem: Problem) -> list[Entry]:
        """List the confirmed entries of the same weights at other sizes, nearest first."""
        same = self._by_weights[weights_of(problem)]
        key = problem.key
        found = [e for other, e in same.items() if other != key and e.state is State.CONFIRMED]
        return sorted(found, key=lambda entry: problem.distance(entry.problem))


def is_hint(entry: Entry, device: Device) -> bool:
    """Tell whether an entry is a winner of another chip with the same back end."""
    similar = entry.device != device and entry.device.backend == device.backend
    return similar and entry.config != STOCK


@dataclass(frozen=True, slots=True)
class Hints:
    """Configs to try first. None is trusted: the study keeps only the legal ones.

    Attributes:
        lent: The winners of the same weights at the next size down and up, or of the parts, after
            that of the same problem with no unit offset.
            Where a fused lender has no winner, its nearest miss comes first.
        others: Those of the nearest problems on this chip and on others, and some runners-up.
        shipped: The shipped result for this very chip and problem, which may be stock.
        lender: The nearest entry in the problem's band, if a search there can serve this one too.
        hopeless: Configs that lost badly for the lender.
        shipped_families: Those that won anything in this device's shipped results.
    """

    lent: tuple[Config, ...] = ()
    others: tuple[Config, ...] = ()
    shipped: Config | None = None
    lender: Entry | None = None
    hopeless: frozenset[Config] = frozenset()
    shipped_families: frozenset[str] = frozenset()


@cache
def shipped_winners(backend: str) -> tuple[Entry, ...]:
    """List the results that ship with the package, newest first."""
    files = sorted((locations.DB / "shipped" / backend).glob("*.json"))
    winners = (winner for file in files for winner in read_export(file).winners)
    return tuple(sorted(winners, key=attrgetter("created"), reverse=True))


@cache
def _shipped_for(device: Device) -> tuple[Mapping[str, Sequence[Entry]], frozenset[str]]:
    """Give the shipped results of this chip by their keys, and the families that they name."""
    by_key = defaultdict(list)
    for entry in shipped_winners(device.backend):
        # Cards that differ only in their memory, as an H100 and an H200 do, want the same configs.
        if replace(entry.device, name=device.name) == device:
            by_key[entry.problem.key].append(entry)
    return by_key, frozenset(entry.config.family for each in by_key.values() for entry in each)


@lru_cache(256)
def _nearest_shipped(problem: Problem, backend: str) -> Sequence[Entry]:
    """Keep them, since a problem's hints are gathered several times before its turn."""
    return _nearest(problem, shipped_winners(backend))


def gather(problem: Problem, history: History, lenders: Iterable[Entry] = ()) -> Hints:
    """Collect a problem's hints. `lenders` are neighbours whose search may serve it too."""
    shipped, plain = _nearest_shipped(problem, history.device.backend), without_offset(problem)
    here, families = _shipped_for(history.device)
    exact = [entry.config for entry in here.get(problem.key, ())]
    twin = None
    # A norm's unit offset costs a kernel one addition, so the same config suits both problems.
    if plain != problem:
        exact += _kernels(here.get(plain.key, ()))
        twin = history.entries.get(plain.key)
    neighbours = [entry for entry in history.neighbours(problem) if entry.config != STOCK]
    below = [entry for entry in neighbours if entry.problem.size < problem.size]
    above = [entry for entry in neighbours if entry.problem.size > problem.size]
    parts = [history.entries.get(part.key) for part in problem.parts]
    lent = _kernels(filter(None, [twin, *_nearest(problem, [*above[:1], *below[:1]]), *parts]))
    others = _kernels(_nearest(problem, [*history.entries.values(), *history.elsewhere, *shipped]))
    lender = _lender(problem, history, lenders)
    # A part's kernels do a fused problem's work too, and a winner's runners-up may suit it better.
    source = lender.problem if lender else max(problem.parts, key=lambda p: p.cost, default=None)
    shares = _shares(history.trials(source)) if source else {}
    ranked = sorted(shares, key=shares.__getitem__)
    if lender and lender.config == STOCK and problem.parts:
        lent = list(dict.fromkeys([*ranked[:1], *lent]))
    hopeless = frozenset(c for c in ranked if lender and shares[c] > _HOPELESS * shares[ranked[0]])
    others[1:1] = [config for config in ranked[:_RUNNERS_UP] if config not in hopeless]
    first = tuple(dict.fromkeys(others))[:_MOST_HINTS]
    return Hints(tuple(lent), first, next(iter(exact), None), lender, hopeless, families)


def study_of(harness: Harness, problem: Problem, known: Hints) -> Study:
    configs = [*known.lent, *known.others]
    return Study(harness.families, problem, harness.backend, configs, known.hopeless)


def short_list(study: Study, problem: Problem, known: Hints) -> list[Config]:
    """List the few configs whose win would make a search needless, if any."""
    if known.shipped and known.shipped != STOCK:
        # A family that those results never name may be newer than they are.
        newer = (c for c in study.best_guesses() if c.family not in known.shipped_families)
        return study.legal([known.shipped, *newer])
    if not (known.lender or known.shipped):
        return []
    sizes = problem.compiled.size, (known.lender.problem if known.lender else problem).compiled.size
    # At half or twice the size another tile may well be better, and the first guesses know which.
    far = known.shipped or max(sizes) >= 2 * min(sizes)
    guesses = [*study.legal(known.others)[:2], *study.best_guesses()] if far else []
    return study.legal([*known.lent, *guesses])


def share_of_stock(trial: Trial) -> float | None:
    """Divide a trial's time by stock's beside it, which cancels the device's changing speed."""
    return trial.time_us / trial.stock_us if trial.time_us and trial.stock_us else None


def _shares(trials: Iterable[Trial]) -> dict[Config, float]:
    return {trial.config: share for trial in trials if (share := share_of_stock(trial))}


def _lender(problem: Problem, history: History, lenders: Iterable[Entry]) -> Entry | None:
    """Pick the nearest entry of the problem's band, if that band was searched at another size."""
    band = order.band(problem)
    mates = [entry for entry in lenders if order.band(entry.problem) == band]
    own = len(history.trials(problem)) if problem.key in history.entries else -1
    served = any(len(history.trials(mate.problem)) > own for mate in mates)
    return mates[0] if served else None


def _nearest(problem: Problem, entries: Iterable[Entry]) -> list[Entry]:
    plain = without_offset(problem)
    alike = ((plain.distance(without_offset(e.problem)), e) for e in entries if e.config != STOCK)
    found = heapq.nsmallest(_NEAREST_ENTRIES, alike, key=lambda pair: pair[0])
    return [entry for distance, entry in found if distance < inf]


def _kernels(entries: Iterable[Entry]) -> list[Config]:
    return list(dict.fromkeys(entry.config for entry in entries if entry.config != STOCK))
