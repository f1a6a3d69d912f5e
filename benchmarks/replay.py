"""Replays the search over recorded sweeps, beside random search. It needs no GPU.

    python benchmarks/replay.py

The seeds were fixed before these shapes were swept, and no stored or shipped winner is used.
"""

import csv
import random
from dataclasses import replace
from pathlib import Path
from statistics import median

from autotune.backends.backend import Backend, Limits
from autotune.backends.device import Device, Environment
from autotune.families import registry
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Matmul
from autotune.search.study import Study
from autotune.search.problem_search import AHEAD as BATCH
from autotune.workloads.shapes import parse_shape

SWEEPS = sorted((Path(__file__).parent / "sweeps").glob("*.csv"))
H100 = Backend(
    Device("cuda", "H100", "sm_90", 132),
    Environment("0.32.5"),
    Limits(80 * 2**30, 50 * 2**20, 227 * 1024, 1024),
)
KERNELS = [family for family in registry.serving("cuda", "matmul").values() if family.sources]
TRIALS = 30


def read(path):
    """The problem, which the file's name gives, and the time of each config."""
    with path.open() as file:
        times = {row["config"]: float(row["time_us"]) for row in csv.DictReader(file)}
    return Matmul(*parse_shape(path.stem.removeprefix("q4-")), quantization=Quantization()), times


def searched(problem, times, run, seeded=True):
    """The best config's time over the time of the best that the search found."""
    families = KERNELS
    if not seeded:
        families = [replace(f, seeds=lambda problem, backend: ()) for f in families]
    study, count = Study(families, problem, H100, seed=run), TRIALS
    while batch := study.ask(count, TRIALS):
        count = BATCH
        for config in batch:
            study.tell(config, times[str(config)])
    assert len(study.times) == TRIALS
    return min(times.values()) / study.ranking()[0][1]


def drawn(times, run):
    return min(times.values()) / min(random.Random(run).sample(list(times.values()), TRIALS))


def main():
    for path in SWEEPS:
        problem, times = read(path)
        scores = {
            "search": [searched(problem, times, run) for run in range(21)],
            "search without seeds": [searched(problem, times, run, False) for run in range(21)],
            "random": [drawn(times, run) for run in range(501)],
        }
        found = ", ".join(f"{name} {median(values):.1%}" for name, values in scores.items())
        print(f"{problem}, {len(times)} configs, median of {TRIALS} trials: {found}")


if __name__ == "__main__":
    main()
