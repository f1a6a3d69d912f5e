"""Proposes the next point of one family, by an Optuna study with a Gaussian process."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from autotune.families.family import Params
from autotune.ops.accuracy import Matrix

# In doublings of one parameter: how far apart two points are before their times are unrelated.
_REACH = 1.75
_NOISE = 0.02
# How much slower a bad point is says nothing about where the best one lies.
_WORST = 2.5
# The last few percent are what is sought, so gaps up to about this share of the best are magnified.
_CLOSE = 0.1

optuna.logging.set_verbosity(optuna.logging.WARNING)


class LegalPointSampler(optuna.samplers.BaseSampler):
    """Offers the untried legal point with the greatest expected improvement.

    Optuna's own samplers draw from the whole grid, where most points are illegal or repeats.
    """

    def __init__(self, points: Sequence[Params], seed: int) -> None:
        self._points = points
        self._indices = {_key(point): index for index, point in enumerate(points)}
        self._features = _features(points)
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
        return dict(self._points[_choose(self._features, timed, pending, self._random)])

    def sample_independent(self, study: optuna.Study, trial: FrozenTrial, *_: Any) -> Any:
        raise AssertionError("every parameter is in the relative search space")


class Proposer:
    """Proposes points of one family, and learns from points that were chosen elsewhere too."""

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


def _features(points: Sequence[Params]) -> Matrix:
    """Express each parameter in doublings, which is how times vary. A step from 0 is one."""
    values = np.array([[point[name] for name in points[0]] for point in points], np.float64)
    least = np.where(values > 0, values, np.inf).min(axis=0, initial=2.0**31)
    return np.log2(np.maximum(values, least / 2))


def _choose(
    points: Matrix, timed: Mapping[int, float], pending: Sequence[int], random: np.random.Generator
) -> int:
    """Pick the index with the greatest expected improvement. A failure's time is infinite."""
    known = [*timed, *pending]
    free = np.setdiff1d(np.arange(len(points)), known)
    times = np.array(list(timed.values()))
    if np.isfinite(times).sum() < 2:
        return int(random.choice(free))
    losses = np.log(np.minimum(times / times.min(), _WORST) - 1 + _CLOSE)
    losses = (losses - losses.mean()) / (losses.std() + 1e-9)
    count = len(losses)
    among, towards = _kernel(points[known], points[known]), _kernel(points[free], points[known])
    among += _NOISE * np.eye(len(known))
    mean = towards[:, :count] @ np.linalg.solve(among[:count, :count], losses)
    # Pending points lower the doubt around them, which spreads a batch out.
    variance = 1 - np.sum(towards * np.linalg.solve(among, towards.T).T, axis=1)
    deviation = np.sqrt(np.maximum(variance, 1e-9))
    z = (losses.min() - mean) / deviation
    below = 0.5 * (1 + np.vectorize(math.erf)(z / math.sqrt(2)))
    gain = deviation * (z * below + np.exp(-z * z / 2) / math.sqrt(2 * math.pi))
    return int(free[np.argmax(gain * random.uniform(0.9, 1, len(free)))])


def _kernel(a: Matrix, b: Matrix) -> Matrix:
    """Compute the Matern 3/2 covariance: times are continuous in a tile's size, but not smooth."""
    distance = math.sqrt(3) / _REACH * np.linalg.norm(a[:, None] - b[None], axis=-1)
    covariance: Matrix = (1 + distance) * np.exp(-distance)
    return covariance
