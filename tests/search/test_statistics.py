import random
from collections import Counter

import pytest

from autotune.measure import confirmation, statistics
from autotune.measure.statistics import Decision

RUNS = 300


def decisions(gain, noise, spikes=0.0, drift=0.0):
    """How races end on a machine with this much noise, sudden stalls and slow drift."""
    random.seed(0)
    load = [1.0]

    def sampler(time_us):
        def sample():
            load[0] *= random.lognormvariate(0, drift)
            stall = 3 if random.random() < spikes else 1
            return time_us * load[0] * stall * random.lognormvariate(0, noise)

        return sample

    races = (confirmation.compare(sampler(100), sampler(100 / gain), 60) for _ in range(RUNS))
    return Counter(race.decision for race in races)


@pytest.mark.parametrize("noise", [0.02, 0.1, 0.3, 0.8])
@pytest.mark.parametrize(("spikes", "drift"), [(0, 0), (0.2, 0.05)])
def test_a_copy_of_stock_rarely_wins(noise, spikes, drift):
    assert decisions(1.0, noise, spikes, drift)[Decision.WIN] < 0.05 * RUNS


def test_heavy_noise_gives_no_decision_either_way():
    assert decisions(1.0, 0.8)[Decision.NOISY] > 0.9 * RUNS
    assert decisions(1.2, 0.5)[Decision.STOCK] < 0.02 * RUNS


def test_a_quiet_machine_decides():
    assert decisions(1.0, 0.02) == {Decision.STOCK: RUNS}
    assert decisions(1.1, 0.02) == {Decision.WIN: RUNS}


def test_a_large_difference_shows_through_noise():
    assert decisions(3.0, 0.3, spikes=0.1) == {Decision.WIN: RUNS}
    assert decisions(0.3, 0.3, spikes=0.1) == {Decision.STOCK: RUNS}


@pytest.mark.parametrize("count", [6, 9, 17, 33])
def test_the_interval_holds_the_median_95_times_in_100(count):
    rng = random.Random(count)
    samples = ([2 * rng.lognormvariate(0, 0.5) for _ in range(count)] for _ in range(4000))
    intervals = [statistics.ratio(sample, [1.0] * count) for sample in samples]
    assert 0.94 < sum(i.low <= 2 <= i.high for i in intervals) / len(intervals) < 0.985
