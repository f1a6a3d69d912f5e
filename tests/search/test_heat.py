"""A device that slows down during a search. Its times are scripted, and its clock is virtual."""

from dataclasses import dataclass, replace

import pytest

from autotune.measure.measurer import Measurement
from autotune.results import Config
from autotune.search.outcome import Reason
from tests.search import virtual
from tests.search.faults import PROBLEM, stored

BEST = Config("upcast")
COOL_US = 100.0


@dataclass
class Heating(virtual.Device):
    """From its first trial, it is hot while `hot(seconds since, trials so far)` holds.

    Then stock takes 30% longer, and the best candidate looks hopeless beside it.
    """

    hot: object = None
    began: float | None = None
    trials: int = 0

    def _is_hot(self):
        return self.began is not None and self.hot(self.now - self.began, self.trials)

    def baseline(self, problem):
        return super().baseline(problem) * (1.3 if self._is_hot() else 1)

    def trial(self, problem, config, *rest):
        self.began = self.now if self.began is None else self.began
        hot, cool = self._is_hot(), super().trial(problem, config, *rest)
        self.trials += 1
        return Measurement(0.0, 2.5 * 1.3 * COOL_US, 1.3 * COOL_US) if hot else cool


def tune(hot, problems=(PROBLEM,), **effort):
    device = Heating(hot=hot)
    return device, virtual.tune(device, problems, **effort)


@pytest.mark.parametrize(
    "hot",
    [lambda seconds, trials: seconds < 2, lambda seconds, trials: trials < 3],
    ids=["it cools in a pause", "it recovers later by itself"],
)
def test_a_trial_taken_while_stock_had_drifted_is_repeated_and_stored_once(hot):
    device, [outcome] = tune(hot)
    assert outcome.entry.config == BEST and device.tried(PROBLEM).count(BEST) == 2
    trials = stored()[1]
    assert {trial.stock_us for trial in trials} == {COOL_US}
    assert len(trials) == len(set(device.tried(PROBLEM)))


def test_a_steady_device_repeats_nothing_and_never_waits():
    device, _ = tune(lambda *_: False)
    assert len(device.tried(PROBLEM)) == len(set(device.tried(PROBLEM)))
    assert [request[0] for request in device.requests].count("baseline") == 1
    assert device.slept == 0


def test_a_device_that_stays_hot_keeps_its_trials_and_is_waited_for_less_and_less():
    class Relapsing(Heating):
        """It is cool only when a problem begins."""

        def baseline(self, problem):
            if not self.tried(problem):
                self.began = None
            return super().baseline(problem)

    device = Relapsing(hot=lambda *_: True)
    problems = [replace(PROBLEM, n=48 + 16 * index) for index in range(6)]
    outcomes = virtual.tune(device, problems)
    assert [outcome.reason for outcome in outcomes] == [Reason.TUNED] * 6
    assert len(stored()[1]) == sum(len(device.tried(problem)) for problem in problems)
    assert 4 < device.slept < 8


def test_waiting_keeps_the_budget():
    device, [outcome] = tune(lambda *_: True, budget=2)
    assert device.slept > 0 and device.now < 2 and outcome.reason is Reason.TUNED
