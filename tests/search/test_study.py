from statistics import median

import pytest

from autotune.backends import cpu
from autotune.families import legality
from autotune.families.family import Family
from autotune.ops.matmul.problem import Matmul
from autotune.results import Config
from autotune.search.study import Study
from benchmarks import replay
from tests.search.faults import covers_all

SIZES = (8, 16, 32, 64, 128)


def too_large(problem, params, backend):
    return "too large" if params["a"] * params["b"] > 2048 else None


def study(*hints):
    family = Family(
        "grid",
        frozenset(),
        {"a": SIZES, "b": SIZES},
        covers_all,
        None,
        too_large,
        operation="matmul",
    )
    return Study([family], Matmul(4, 8, 8), cpu.detect(), hints)


def test_every_legal_point_is_offered_once_and_no_other():
    made, offered = study(), []
    while batch := made.ask(4, trials=1000):
        offered += batch
        for config in batch:
            made.tell(config, None if config.params["a"] == 16 else sum(config.params.values()))
    legal = {(a, b) for a in SIZES for b in SIZES if a * b <= 2048}
    assert sorted(tuple(config.params.values()) for config in offered) == sorted(legal)


def test_hints_come_first_and_illegal_ones_not_at_all():
    good, bad = (Config.of("grid", {"a": 128, "b": b}) for b in (8, 128))
    assert study(bad, Config.of("other", {}), good).ask(1, trials=5) == [good]
    assert study().legal([bad, good, Config.of("grid", {"a": 7, "b": 8})]) == [good]


def test_the_sweeps_are_there_and_exhaustive():
    assert len(replay.SWEEPS) == 3
    for problem, times in map(replay.read, replay.SWEEPS):
        legal = {
            str(Config.of(family.name, point))
            for family in replay.KERNELS
            for point in legality.legal_points(family, problem, replay.H100)
        }
        assert times.keys() == legal
        assert len(legal) >= 300


@pytest.mark.parametrize("path", replay.SWEEPS, ids=lambda path: path.stem)
def test_in_replay_30_trials_reach_97_percent_and_beat_random_search(path):
    problem, times = replay.read(path)
    ours = median(replay.searched(problem, times, run) for run in range(7))
    assert ours >= 0.97
    assert ours > median(replay.drawn(times, run) for run in range(501))


def test_a_finished_search_is_not_reopened_by_a_new_hint():
    made = study(Config.of("grid", {"a": 128, "b": 8}))
    for b in SIZES[:3]:
        made.tell(Config.of("grid", {"a": 8, "b": b}), 1.0)
    assert made.ask(9, trials=3) == []
