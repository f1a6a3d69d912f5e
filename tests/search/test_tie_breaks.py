"""A winner must gain by the device's clock or the host's, and lose by neither that counts."""

from dataclasses import replace
from itertools import cycle
from types import SimpleNamespace

import pytest

from autotune.measure import confirmation, dependency
from autotune.measure.measurer import Measurer
from autotune.measure.statistics import Decision
from autotune.measure.timing import Contender
from autotune.ops.ceilings import Ceilings
from autotune.ops.matmul.problem import Epilogue
from autotune.ops.rowwise import operation as rowwise
from autotune.results import STOCK, Config
from tests.search.faults import PROBLEM, faulty, harness, unfused_is_as_fast

FUSED = replace(PROBLEM, epilogue=Epilogue(activation="relu"))
ROWWISE = rowwise.OPERATION.examples[0]
CONFIG = Config.of("faulty", {"fault": 0})


def confirmed(monkeypatch, timer, problem, replayed=False):
    monkeypatch.setattr(dependency, "has_clock", lambda backend: True)
    return Measurer(harness(timer, faulty("none"))).confirm(problem, CONFIG, [], 1.0, replayed)


@pytest.mark.parametrize(
    ("problem", "replayed", "on_device", "compiled", "uncompiled", "gain"),
    [
        (PROBLEM, False, 5.0, 100.0, 100.0, 2.0),
        (PROBLEM, False, 5.0, 115.0, 100.0, None),
        (PROBLEM, False, 5.0, 100.0, 115.0, None),
        (PROBLEM, False, 10.0, 25.0, 25.0, 4.0),
        (PROBLEM, False, 10.0, 95.0, 95.0, None),
        (PROBLEM, False, 11.0, 25.0, 25.0, None),
        (PROBLEM, True, 5.0, 115.0, 200.0, 2.0),
        (PROBLEM, True, 10.0, 100.0, 100.0, None),
        (FUSED, False, 5.0, 115.0, 200.0, 2.0),
        (FUSED, False, 14.0, 25.0, 25.0, 4.0),
        (FUSED, False, 16.0, 25.0, 25.0, None),
    ],
)
def test_the_decision_on_a_slow_host(
    monkeypatch, problem, replayed, on_device, compiled, uncompiled, gain
):
    def timer(inputs, contender):
        assert contender.bare == (replayed or problem is FUSED or contender.on_device)
        if contender.on_device:
            return lambda: 10.0 if contender.config == STOCK else on_device
        ours = compiled if contender.compiled else uncompiled
        return lambda: 100.0 if contender.config == STOCK else ours

    result = confirmed(monkeypatch, timer, problem, replayed)
    assert (result.race.gain.low if result.decision is Decision.WIN else None) == gain
    assert result.host_bound == (gain is None and on_device == 5)


@pytest.mark.parametrize(("host", "decision"), [(100.0, Decision.WIN), (115.0, Decision.STOCK)])
def test_the_host_may_not_lose_at_the_end_of_a_range(monkeypatch, host, decision):
    def timer(inputs, contender):
        if contender.on_device:
            return lambda: 10.0 if contender.config == STOCK else 5.0
        ours = host if inputs.problem.m == 33 else 50.0
        return lambda: 100.0 if contender.config == STOCK else ours

    assert confirmed(monkeypatch, timer, PROBLEM.at(64)).decision is decision


def test_another_process_on_the_device_does_not_cost_a_winner_its_place(monkeypatch):
    def timer(inputs, contender):
        if contender.on_device:
            return lambda: 96.0 if contender.config == STOCK else 18.0
        return cycle([100.0] if contender.config == STOCK else [400.0, 400.0, 35.0]).__next__

    assert confirmed(monkeypatch, timer, PROBLEM).decision is Decision.WIN


def test_a_race_uses_the_samplers_of_the_trial(monkeypatch):
    made = []

    def timer(inputs, contender):
        made.append(contender.config)
        return lambda: 1e4 if contender.config == STOCK else 5e3

    monkeypatch.setattr(dependency, "has_clock", lambda backend: True)
    measurer = Measurer(harness(timer, faulty("none")))
    for problem in (PROBLEM, PROBLEM.at(2)):
        measurer.trial(problem, CONFIG, 1.0, Ceilings(1e10, 1e11, 1.0))
        assert measurer.confirm(problem, CONFIG, [], 1.0).decision is Decision.WIN
    assert made == [STOCK, CONFIG] * 2


def test_a_fused_kernel_that_only_ties_with_its_parts_winners_is_not_kept():
    config, measurer = (
        Config.of("faulty", {"fault": 0}),
        Measurer(harness(unfused_is_as_fast, faulty("none"))),
    )
    result = measurer.confirm(FUSED, config, [config], 1.0)
    assert (result.decision, result.note) == (
        Decision.STOCK,
        "faulty did not beat the unfused form",
    )


@pytest.mark.parametrize(
    ("problem", "launches", "theirs", "ours", "wins"),
    [
        (FUSED, 2, 10.0, 12.0, True),
        (FUSED, 1, 8.0, 9.0, False),
        (FUSED, 2, 10.0, 16.0, False),
        (FUSED, 2, 60.0, 62.0, True),
        (FUSED, 2, 60.0, 66.0, False),
        (ROWWISE, 1, 8.0, 9.0, True),
        (ROWWISE, 1, 8.0, 14.0, False),
    ],
)
def test_one_launch_replaces_several_whatever_the_hosts_noise(
    monkeypatch, problem, launches, theirs, ours, wins
):
    def timer(inputs, contender):
        if not contender.on_device:
            return lambda: 100.0
        return lambda: theirs if contender.config == STOCK else ours

    monkeypatch.setattr(dependency, "has_clock", lambda backend: True)
    inputs = SimpleNamespace(problem=problem, backend=harness(timer, faulty("none")).backend)
    rival = confirmation.Rival("the unfused form", inputs, None, launches)
    result = confirmation.against([rival], Contender(CONFIG, None, bare=True), timer, 1.0, 0.0)
    assert (result.decision is Decision.WIN) == wins
