"""An Optuna study over the legal points of one family."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from autotune.families.family import Params
from autotune.search import surrogate

optuna.logging.set_verbosity(optuna.logging.WARNING)


class LegalPointSampler(optuna.samplers.BaseSampler):
    """Offers the untried legal point with the greatest expected improvement.

    Optuna's own samplers draw from the whole grid, where most points are illegal or repeats.
    """

    def __init__(self, points: Sequence[Params], seed: int) -> None:
        self._points = points
        self._indices = {_key(point): index for index, point in enumerate(points)}
        self._features = surrogate.features(points)
        self._random = np.random.default_rng(seed)
        self.space: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(sorted({point[name] for point in points}))
            for name in points[0]
        }

    def infer_relative_search_space(self, *_: Any) -> dict[str, BaseDistribution]:
        return self.space

    def sample_relative(self, study: optuna.Study, *_: Any) -> dict[str, Any]:
        timed, pending = {}, []
        for trial in study.get_trials(deepcopy=False):
            if (index := self._indices.get(_key(trial.params))) is None:
                continue
            if trial.state is TrialState.RUNNING:
                pending.append(index)
            else:
                timed[index] = math.inf if trial.value is None else trial.value
        return dict(self._points[surrogate.choose(self._features, timed, pending, self._random)])

    def sample_independent(self, study: optuna.Study, trial: FrozenTrial, *_: Any) -> Any:
        raise AssertionError("every parameter is in the relative search space")


class Proposer:
    """Ask and tell, where a result may also be of a point that was chosen elsewhere."""

    def __init__(self, points: Sequence[Params], seed: int) -> None:
        self._sampler = LegalPointSampler(points, seed)
        self._study = optuna.create_study(sampler=self._sampler)
        self._trials: dict[object, optuna.Trial] = {}
        self._size = len(points)

    @property
    def exhausted(self) -> bool:
        return len(self._trials) == self._size

    def ask(self) -> Params:
        trial = self._study.ask(self._sampler.space)
        self._trials[_key(trial.params)] = trial
        return trial.params

    def claim(self, point: Params) -> None:
        """Count a point as under trial."""
        if _key(point) not in self._trials:
            self._study.enqueue_trial(dict(point))
            self.ask()

    def tell(self, point: Params, time_us: float | None) -> None:
        self.claim(point)
        state = TrialState.FAIL if time_us is None else TrialState.COMPLETE
        self._study.tell(self._trials[_key(point)], time_us, state, skip_if_finished=True)


def _key(point: Params) -> object:
    return frozenset(point.items())
