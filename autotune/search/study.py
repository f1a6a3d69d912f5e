"""Chooses what to try next: hints, then seeds and small spaces, then Optuna's proposals."""

import math
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, islice, zip_longest

from autotune.backends.backend import Backend
from autotune.families import legality
from autotune.families.family import Family
from autotune.ops.problem import Problem
from autotune.results import Config
from autotune.search.sampler import Proposer

# A model of the space cannot repay its trials on so few points.
_ENUMERATED = 6
_SEEDS_IN_REGION, _SEEDS_ELSEWHERE = 4, 2
# A family whose best is further behind than this is unlikely to catch up by tuning.
_CONTENDING = 1.2


class Study:
    """Ask and tell over the legal points of every family. No point is offered twice."""

    def __init__(
        self,
        families: Iterable[Family],
        problem: Problem,
        backend: Backend,
        hints: Sequence[Config] = (),
        excluded: Collection[Config] = (),
        seed: int = 0,
    ) -> None:
        region = problem.region
        self._proposers: dict[str, Proposer] = {}
        self._legal: set[Config] = set()
        # Small spaces in full, and for each large one its seeds.
        enumerated: list[Config] = []
        openers: list[list[Config]] = []
        for family in sorted(families, key=lambda f: region not in f.regions):
            points = list(legality.legal_points(family, problem, backend))
            configs = [Config.of(family.name, point) for point in points]
            self._legal.update(configs)
            seeds = family.seeds(problem.compiled, backend) if points else ()
            seeded = self._only_legal(Config.of(family.name, point) for point in seeds)
            if len(points) <= _ENUMERATED:
                enumerated += [config for config in seeded + configs if config not in excluded]
            else:
                self._proposers[family.name] = Proposer(points, seed)
                count = _SEEDS_IN_REGION if region in family.regions else _SEEDS_ELSEWHERE
                openers.append(seeded[:count] or [configs[len(configs) // 2]])
        self.hints = self._only_legal(hints)
        # Every family's best guess comes before any family's second.
        first, *later = [*zip_longest(*openers)] or [()]
        self._queue = self._only_legal([*self.hints, *first, *enumerated, *chain(*later)])
        self._survey = self._only_legal([*first, *enumerated])
        self._offered: set[Config] = set()
        self._turn = 0
        # None for a failure.
        self.times: dict[Config, float | None] = {}

    @property
    def surveyed(self) -> bool:
        """False while a small space, or a family's best guess, is offered but not yet tried."""
        return all(config in self.times for config in self._survey if config in self._offered)

    def ask(self, count: int, trials: int) -> list[Config]:
        """Up to `count` new points. Large spaces get `trials` in all; 0 asks for hints alone."""
        return list(islice(iter(lambda: self._next(trials), None), count))

    def tell(self, config: Config, time_us: float | None) -> None:
        """Record a result, from this run or an earlier one. A failure outweighs any time."""
        if config not in self._legal or (config in self.times and time_us is not None):
            return
        self._offered.add(config)
        self.times[config] = time_us
        if proposer := self._proposers.get(config.family):
            proposer.tell(config.params, time_us)

    def ranking(self) -> list[tuple[Config, float]]:
        """The points that ran, fastest first."""
        timed = [(config, time) for config, time in self.times.items() if time is not None]
        return sorted(timed, key=lambda entry: entry[1])

    def _only_legal(self, configs: Iterable[Config]) -> list[Config]:
        return [config for config in dict.fromkeys(configs) if config in self._legal]

    def _next(self, trials: int) -> Config | None:
        spent = sum(config.family in self._proposers for config in self._offered) >= trials
        queue = self._queue if trials else self.hints
        if spent and trials:
            queue = [config for config in queue if config.family not in self._proposers]
        waiting = (config for config in queue if config not in self._offered)
        # With no result to go by, a proposal would be a blind guess.
        config = next(waiting, None) or (None if spent or not self.times else self._propose())
        if config:
            self._offered.add(config)
            if proposer := self._proposers.get(config.family):
                proposer.claim(config.params)
        return config

    def _propose(self) -> Config | None:
        """A point of the leading family, or every third turn of one that is close behind."""
        best = {name: math.inf for name, p in self._proposers.items() if not p.exhausted}
        for config, time in self.ranking():
            if config.family in best:
                best[config.family] = min(best[config.family], time)
        if not best:
            return None
        leader, *rest = sorted(best, key=best.__getitem__)
        close = [name for name in rest if best[name] <= _CONTENDING * best[leader]]
        self._turn += 1
        name = close[self._turn // 3 % len(close)] if close and self._turn % 3 == 0 else leader
        return Config.of(name, self._proposers[name].ask())
