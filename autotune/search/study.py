"""Chooses what to try next: hints, then first guesses and small spaces, then Optuna's proposals."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from autotune.backends.backend import Backend
from autotune.families import legality
from autotune.families.family import Family, Params
from autotune.ops.problem import Problem
from autotune.results import Config
from autotune.search.sampler import Proposer

# A model of the space cannot repay its trials on so few points.
_ENUMERATED = 6
# Listing the legal points of a wider space takes as long as several trials, so it is put off.
_WIDE = 256
_GUESSES_IN_REGION, _GUESSES_ELSEWHERE = 4, 2
# A family whose best is further behind than this is unlikely to catch up by tuning.
_CONTENDING = 1.2
# Two timings of one config differ by about this much, so less is no gain.
_GAIN = 0.97
# A family that has been given so many trials, and has never run, gets no more.
_MOST_FAILURES = 3


class _Opening(NamedTuple):
    """What is tried before any proposal.

    Attributes:
        survey: Each family's best guess, and all of each small space.
        large: The names of the families whose spaces are not small.
    """

    queue: list[Config]
    survey: list[Config]
    large: list[str]


@lru_cache(32)
def _points(family: Family, problem: Problem, backend: Backend) -> Sequence[Params]:
    """List a family's legal points, once for compiling ahead and for the search."""
    return tuple(legality.legal_points(family, problem, backend))


class Study:
    """Offers the legal points of every family, each once, and keeps their results.

    Attributes:
        shares: Each tried point's time as a share of stock's, or None for a failure.
    """

    def __init__(
        self,
        families: Iterable[Family],
        problem: Problem,
        backend: Backend,
        hints: Sequence[Config] = (),
        excluded: Collection[Config] = (),
        seed: int = 0,
        proposer: type[Proposer] = Proposer,
    ) -> None:
        self._problem, self._backend, self._excluded, self._seed = problem, backend, excluded, seed
        able = [
            family for family in families if not legality.why_unsupported(family, problem, backend)
        ]
        able.sort(key=lambda family: problem.region not in family.regions)
        self._families = {family.name: family for family in able}
        self._hints, self._new_proposer = hints, proposer
        self._proposers: dict[str, Proposer] = {}
        self._offered: dict[Config, None] = {}
        self._turn = 0
        self.shares: dict[Config, float | None] = {}

    @property
    def empty(self) -> bool:
        """Whether every family refuses the problem."""
        return not self._families

    def legal(self, configs: Iterable[Config]) -> list[Config]:
        return list(filter(self._is_legal, dict.fromkeys(configs)))

    def best_guesses(self) -> list[Config]:
        """List the best guess of each family of kernels that is meant for the problem's region."""
        meant = (f for f in self._families.values() if self._problem.region in f.regions)
        return [config for family in meant if family.sources for config in self._guesses(family, 1)]

    @property
    def opening(self) -> list[Config]:
        """The points that will be offered first."""
        return [config for config in self._opening.queue if config not in self._offered]

    def unsurveyed(self, trials: int) -> list[Config]:
        """List what must still be tried before it can be said that stock is best."""
        survey, large = self._opening.survey, self._opening.large
        spent = sum(config.family in large for config in self.shares) >= trials
        return [c for c in survey if c not in self.shares and not (spent and c.family in large)]

    def ask(self, count: int, trials: int) -> list[Config]:
        """Offer up to `count` new points. The large spaces get `trials` in all."""
        return list(islice(iter(lambda: self._next(trials), None), count))

    def tell(self, config: Config, share: float | None) -> None:
        """Record a result. A later time replaces an earlier one, but never a failure."""
        if not self._is_legal(config) or self.shares.get(config, 0) is None:
            return
        self._offered[config], self.shares[config] = None, share
        if proposer := self._proposers.get(config.family):
            proposer.tell(config.params, share)

    def ranking(self) -> list[tuple[Config, float]]:
        """List the points that ran, fastest first."""
        timed = [(config, share) for config, share in self.shares.items() if share is not None]
        return sorted(timed, key=lambda entry: entry[1])

    def since_gain(self) -> int:
        """Count the trials since the last one that was clearly the best so far."""
        best, count = math.inf, 0
        for share in self.shares.values():
            best, count = (share, 0) if share and share < _GAIN * best else (best, count + 1)
        return count

    def _is_legal(self, config: Config) -> bool:
        family, params = self._families.get(config.family), config.params
        if family is None or params.keys() != family.space.keys():
            return False
        known = all(value in family.space[name] for name, value in params.items())
        return known and not legality.why_illegal(family, self._problem, params, self._backend)

    def _guesses(self, family: Family, count: int) -> list[Config]:
        points = family.first_guesses(self._problem.compiled, self._backend)
        configs = dict.fromkeys(Config.of(family.name, point) for point in points)
        return list(islice(filter(self._is_legal, configs), count))

    @cached_property
    def _opening(self) -> _Opening:
        small: list[Config] = []
        openers: dict[str, list[Config]] = {}
        for name, family in self._families.items():
            meant = self._problem.region in family.regions
            guesses = self._guesses(family, _GUESSES_IN_REGION if meant else _GUESSES_ELSEWHERE)
            if guesses and math.prod(map(len, family.space.values())) > _WIDE:
                openers[name] = guesses
            elif (
                len(points := _points(family, self._problem.compiled, self._backend)) > _ENUMERATED
            ):
                openers[name] = guesses or [Config.of(name, points[len(points) // 2])]
            else:
                small += dict.fromkeys([*guesses, *(Config.of(name, point) for point in points)])
        # Every family's best guess comes before any family's second.
        first, *later = [*zip_longest(*openers.values())] or [()]
        survey = [config for config in (*first, *small) if config not in self._excluded]
        queue = [*survey, *filter(None, chain(*later))]
        # Where there are kernels, a rewrite in MLX's own operations seldom beats them.
        queue.sort(key=lambda config: not self._families[config.family].sources)
        return _Opening([*dict.fromkeys([*self.legal(self._hints), *queue])], survey, [*openers])

    def _next(self, trials: int) -> Config | None:
        large = self._opening.large
        spent = sum(config.family in large for config in self._offered) >= trials
        waiting = (config for config in self.opening if not (spent and config.family in large))
        config = next(waiting, None)
        # Before the first guesses' results are in, a proposal would be little better than chance.
        guesses = (guess for guess in self._opening.queue if guess.family in large)
        if not (config or spent) and all(guess in self.shares for guess in guesses):
            config = self._propose()
        if config:
            self._offered[config] = None
            if proposer := self._proposers.get(config.family):
                proposer.claim(config.params)
        return config

    def _propose(self) -> Config | None:
        """Propose a point of the leading family, or every third turn of one close behind."""
        tried = Counter(config.family for config in self._offered)
        best = {name: math.inf for name in self._opening.large if tried[name] < _MOST_FAILURES}
        for config, share in reversed(self.ranking()):
            if config.family in self._opening.large:
                best[config.family] = share
        self._turn += 1
        while best:
            leader, *rest = sorted(best, key=best.__getitem__)
            close = [name for name in rest if best[name] <= _CONTENDING * best[leader]]
            name = close[self._turn // 3 % len(close)] if close and self._turn % 3 == 0 else leader
            if not (proposer := self._proposer(name)).exhausted:
                return Config.of(name, proposer.ask())
            del best[name]
        return None

    def _proposer(self, name: str) -> Proposer:
        if name not in self._proposers:
            points = _points(self._families[name], self._problem.compiled, self._backend)
            proposer = self._new_proposer(points, self._seed)
            for config in (config for config in self._offered if config.family == name):
                proposer.claim(config.params)
                if config in self.shares:
                    proposer.tell(config.params, self.shares[config])
            self._proposers[name] = proposer
        return self._proposers[name]
