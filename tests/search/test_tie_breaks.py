"""Where the host's clock cannot part a fused candidate from stock, the device's clock decides."""

from dataclasses import replace

import pytest

from autotune.measure import dependency
from autotune.measure.measurer import Measurer
from autotune.measure.statistics import Decision
from autotune.ops.matmul.problem import Epilogue
from autotune.results import STOCK, Config
from tests.search.faults import PROBLEM, faulty, harness, unfused_is_as_fast

FUSED = replace(PROBLEM, epilogue=Epilogue(activation="relu"))
GROUP = replace(PROBLEM, group=(32, 16))


@pytest.mark.parametrize(
    ("problem", "compiled", "on_device", "uncompiled", "decision"),
    [
        (FUSED, 100.0, 50.0, 100.0, Decision.WIN),
        (FUSED, 100.0, 100.0, 100.0, Decision.STOCK),
        (FUSED, 115.0, 50.0, 100.0, Decision.STOCK),
        (GROUP, 100.0, 50.0, 200.0, Decision.WIN),
        (GROUP, 115.0, 50.0, 80.0, Decision.STOCK),
        (PROBLEM, 100.0, 50.0, 100.0, Decision.STOCK),
    ],
)
def test_the_decision(monkeypatch, problem, compiled, on_device, uncompiled, decision):
    def timer(inputs, contender):
        assert contender.bare == bool(problem.parts)
        host = compiled if contender.compiled else uncompiled
        ours = on_device if contender.on_device else host
        return lambda: 100.0 if contender.config == STOCK else ours

    monkeypatch.setattr(dependency, "has_clock", lambda backend: True)
    measurer = Measurer(harness(timer, faulty("none")))
    result = measurer.confirm(problem, Config.of("faulty", {"fault": 0}), [], 1.0)
    assert result.decision is decision
    assert decision is not Decision.WIN or result.race.gain.low == 2.0


@pytest.mark.parametrize(("host", "decision"), [(100.0, Decision.WIN), (115.0, Decision.STOCK)])
def test_a_tie_at_the_end_of_a_range_goes_to_the_devices_clock(monkeypatch, host, decision):
    def timer(inputs, contender):
        ours = host if inputs.problem.m == 33 and not contender.on_device else 50.0
        return lambda: 100.0 if contender.config == STOCK else ours

    monkeypatch.setattr(dependency, "has_clock", lambda backend: True)
    measurer = Measurer(harness(timer, faulty("none")))
    result = measurer.confirm(PROBLEM.at(64), Config.of("faulty", {"fault": 0}), [], 1.0)
    assert result.decision is decision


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
