"""A race looks again when a few stalls hide a large gain."""

from math import inf

import pytest

from autotune.bench import race, sampling
from autotune.bench.jobs import Job
from autotune.measure import statistics

STALLED, STEADY = [0.4] * 7 + [3.0] * 2, [0.4] * 9


@pytest.mark.parametrize(
    ("first", "deadline", "rounds", "proved"),
    [
        (STALLED, inf, 18, True),
        (STALLED, 0, 9, False),
        (STEADY, inf, 9, True),
        ([1.0] * 9, inf, 9, False),
    ],
    ids=["stalls", "no time", "proved at once", "no gain"],
)
def test_the_rounds_that_a_race_takes(monkeypatch, first, deadline, rounds, proved):
    replays = iter([first, STEADY])

    def sample(loaded, job, cache, chosen, deadline):
        times = {"stock": [1.0] * 9, "tuned": [1.1] * 9, "replay": list(next(replays))}
        return {way: sampling.Run(None, way, None, samples=times[way]) for way in chosen}

    monkeypatch.setattr(sampling, "sample", sample)
    runs = race._sampled(None, Job("decode"), [], deadline)
    assert {len(run.samples) for run in runs.values()} == {rounds}
    assert (statistics.ratio(runs["stock"].samples, runs["replay"].samples).low > 1) == proved
