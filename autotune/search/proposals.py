"""An Optuna study over the legal points of one family."""

import math
from collections.abc import Sequence

import numpy as np
import optuna
from optuna.distributions import IntDistribution

from autotune.families.family import Family, Params

optuna.logging.set_verbosity(optuna.logging.WARNING)


class Proposer:
    """Parameters are searched by their rank among a family's values, which are ordered."""

    def __init__(self, family: Family, points: Sequence[Params], seed: int) -> None:
        self._points = points
        self._values = {name: sorted({point[name] for point in points}) for name in family.space}
        self._axes = {name: IntDistribution(0, len(v) - 1) for name, v in self._values.items()}
        self._ranks = np.array([list(self._rank(point).values()) for point in points])
        self._free = np.ones(len(points), bool)
        self._random = np.random.default_rng(seed)
        self._study = optuna.create_study(
            sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=4)
        )

    @property
    def exhausted(self) -> bool:
        return not self._free.any()

    def ask(self) -> Params:
        trial = self._study.ask(dict(self._axes))
        self._study.tell(trial, state=optuna.trial.TrialState.FAIL)
        wanted = np.array([trial.params[name] for name in self._axes])
        distance = np.abs(self._ranks - wanted).sum(axis=1) + self._random.random(len(self._free))
        return self._points[int(np.argmin(np.where(self._free, distance, np.inf)))]

    def claim(self, point: Params) -> None:
        self._free &= (self._ranks != list(self._rank(point).values())).any(axis=1)

    def tell(self, point: Params, time_us: float | None) -> None:
        self.claim(point)
        value = math.inf if time_us is None else math.log(time_us)
        self._study.add_trial(
            optuna.trial.create_trial(
                params=self._rank(point), distributions=dict(self._axes), value=value
            )
        )

    def _rank(self, point: Params) -> dict[str, int]:
        return {name: values.index(point[name]) for name, values in self._values.items()}
