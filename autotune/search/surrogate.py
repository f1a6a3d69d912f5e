"""A Gaussian process over a few hundred points, to choose which of them to time next."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from autotune.families.family import Params
from autotune.ops.accuracy import Matrix

# In doublings of one parameter: how far apart two points are before their times are unrelated.
_REACH = 1.75
_NOISE = 0.02
# How much slower a bad point is says nothing about where the best one lies.
_WORST = 2.5
# The last few percent are what is sought, so gaps up to about this share of the best are magnified.
_CLOSE = 0.1


def features(points: Sequence[Params]) -> Matrix:
    """Each parameter in doublings, as the hardware feels it. A step from 0 counts as one."""
    values = np.array([[point[name] for name in points[0]] for point in points], np.float64)
    least = np.where(values > 0, values, np.inf).min(axis=0, initial=2.0**31)
    return np.log2(np.maximum(values, least / 2))


def choose(
    points: Matrix, timed: Mapping[int, float], pending: Sequence[int], random: np.random.Generator
) -> int:
    """The index of the next point. `timed` holds infinity for a failure."""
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
    """Matern 3/2: times are continuous in a tile's size, but far from smooth."""
    distance = math.sqrt(3) / _REACH * np.linalg.norm(a[:, None] - b[None], axis=-1)
    covariance: Matrix = (1 + distance) * np.exp(-distance)
    return covariance
