"""Replays the search over recorded sweeps, beside Optuna's TPE and random search. It needs no GPU.

    python benchmarks/replay.py

The first guesses were fixed before these shapes were swept, and no stored winner is used.
"""

import csv
import math
import random
import warnings
from dataclasses import replace
from pathlib import Path
from statistics import mean, median

import optuna
from optuna.distributions import IntDistribution
from optuna.samplers import TPESampler

from autotune.backends.backend import Backend, Limits
from autotune.backends.device import Device, Environment
from autotune.families import registry
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Matmul
from autotune.search.problem_search import AHEAD
from autotune.search.sampler import Proposer
from autotune.search.study import Study
from autotune.workloads.values import parse_shape

SWEEPS = sorted((Path(__file__).parent / "sweeps").glob("*.csv"))
H100 = Backend(
    Device("cuda", "H100", "sm_90", 132),
    Environment("0.32.5"),
    Limits(80 * 2**30, 50 * 2**20, 227 * 1024, 1024),
)
# The sweeps do not cover the ring, which is meant for one token.
KERNELS = [
    family
    for family in registry.serving("cuda", "matmul").values()
    if family.sources and family.name != "cuda_ring"
]
TRIALS, RUNS = 30, 21
# After so many illegal or repeated suggestions in a row, TPE is given a random legal point.
SUGGESTIONS = 30


def read(path):
    """The problem, which the file's name gives, and the time of each config."""
    with path.open() as file:
        times = {row["config"]: float(row["time_us"]) for row in csv.DictReader(file)}
    return Matmul(*parse_shape(path.stem.removeprefix("q4-")), quantization=Quantization()), times


class TreeParzen:
    """Optuna's own TPE in place of our sampler, over the same values of each parameter.

    An illegal or repeated suggestion costs it no trial: it is told so, and asked again.
    """

    def __init__(self, points, seed):
        self._free, self._times, self._pending = {key(point) for point in points}, {}, {}
        self._values = {name: sorted({point[name] for point in points}) for name in points[0]}
        # Positions, so that it knows which values are neighbours.
        self._space = {name: IntDistribution(0, len(v) - 1) for name, v in self._values.items()}
        sampler = TPESampler(seed=seed, n_startup_trials=4, multivariate=True, constant_liar=True)
        self._study, self._random = optuna.create_study(sampler=sampler), random.Random(seed)

    @property
    def exhausted(self):
        return not self._free

    def ask(self):
        for _ in range(SUGGESTIONS):
            trial = self._study.ask(self._space)
            point = {name: self._values[name][index] for name, index in trial.params.items()}
            if key(point) in self._free:
                self._free.remove(key(point))
                self._pending[key(point)] = trial
                return point
            self._study.tell(trial, self._times.get(key(point), math.inf))
        self.claim(point := dict(self._random.choice(sorted(self._free))))
        return point

    def claim(self, point):
        if key(point) in self._free:
            self._free.remove(key(point))
            self._study.enqueue_trial(
                {name: self._values[name].index(point[name]) for name in point}
            )
            self._pending[key(point)] = self._study.ask(self._space)

    def tell(self, point, time_us):
        self.claim(point)
        self._times[key(point)] = time_us
        self._study.tell(self._pending.pop(key(point)), time_us)


def key(point):
    return tuple(sorted(point.items()))


def searched(problem, times, run, guessed=True, proposer=Proposer):
    """The best config's time over the time of the best that the search found."""
    families = KERNELS
    if not guessed:
        families = [replace(f, first_guesses=lambda problem, backend: ()) for f in families]
    study = Study(families, problem, H100, seed=run, proposer=proposer)
    waiting = study.ask(AHEAD, TRIALS)
    while waiting:
        config = waiting.pop(0)
        study.tell(config, times[str(config)])
        waiting += study.ask(AHEAD - len(waiting), TRIALS)
    assert len(study.shares) == TRIALS
    return min(times.values()) / study.ranking()[0][1]


def drawn(times, run):
    return min(times.values()) / min(random.Random(run).sample(list(times.values()), TRIALS))


def main():
    warnings.simplefilter("ignore")
    for path in SWEEPS:
        problem, times = read(path)
        scores = {
            f"{name}{'' if guessed else ' without guesses'}": [
                searched(problem, times, run, guessed, proposer) for run in range(RUNS)
            ]
            for guessed in (True, False)
            for name, proposer in (("ours", Proposer), ("TPE", TreeParzen))
        }
        scores["random"] = [drawn(times, run) for run in range(501)]
        print(f"{problem}, {len(times)} configs, {TRIALS} trials:")
        for name, values in scores.items():
            print(f"  {name}: median {median(values):.1%}, mean {mean(values):.1%}", flush=True)


if __name__ == "__main__":
    main()
