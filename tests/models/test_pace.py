"""A short sample must give the pace of a long run. Host and device are scripted here."""

from contextlib import nullcontext
from itertools import count
from types import SimpleNamespace

import pytest

from autotune.bench import generators, sampling
from autotune.bench.jobs import Job
from autotune.results import Strategy


class Machine:
    """A host that issues steps, and a device that runs them in order. Times are in milliseconds."""

    def __init__(self):
        self.now = self.device_free = self.owed = 0.0

    def finish(self):
        self.now = max(self.now, self.device_free)

    def running(self, model, strategy):
        """A replay borrows its caches again after each change of strategy."""
        self.owed = 9.0
        return nullcontext()

    def steps(self, host, device, lag=1, ahead=True, stalls=()):
        """Like mlx-lm, issue a step and then wait for the one before it, or for the step itself.

        The device can begin a step `lag` after the host does.
        """
        for index in count():
            began, before = self.now + self.owed + 40 * (index in stalls), self.device_free
            self.now, self.owed = began + host, 0.0
            self.device_free = max(self.now, max(began + lag, before) + device)
            self.now = max(self.now, before if ahead else self.device_free)
            yield [index]


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    clock = SimpleNamespace(perf_counter=lambda: machine.now / 1e3, monotonic=lambda: 0)
    monkeypatch.setattr(sampling, "time", clock)
    monkeypatch.setattr(sampling, "running", machine.running)
    monkeypatch.setattr(sampling, "why_not_replayed", lambda model: None)
    monkeypatch.setattr(generators, "finish", machine.finish)
    return machine


@pytest.mark.parametrize("stock", [20, 100])
@pytest.mark.parametrize(
    "step",
    [
        pytest.param({"host": 1, "device": 5.5}, id="the device sets the pace"),
        pytest.param({"host": 4.5, "device": 5.5}, id="the host gets ahead slowly"),
        pytest.param({"host": 4.5, "device": 5.5, "lag": 4.5}, id="one launch at the end"),
        pytest.param({"host": 5.5, "device": 2, "lag": 5.5}, id="the host sets the pace"),
        pytest.param({"host": 2, "device": 3.5, "lag": 2, "ahead": False}, id="they take turns"),
    ],
)
def test_a_sample_is_the_pace_of_a_long_run(machine, monkeypatch, stock, step):
    steps = iter([machine.steps(stock, 10), machine.steps(**step)])
    monkeypatch.setattr(generators, "start", lambda *arguments: next(steps))
    chosen = [Strategy.STOCK, Strategy.REPLAY]
    with sampling.warmed(SimpleNamespace(model=None), Job("decode"), [], chosen, 0.5) as runs:
        sampling.take_rounds(runs, 2)
    assert runs[Strategy.STOCK].samples == pytest.approx([stock / 1e3] * 2)
    assert runs[Strategy.REPLAY].samples == pytest.approx([0.0055] * 2)


@pytest.mark.parametrize("stalled", range(7))
def test_a_stall_cannot_make_a_sample_much_too_quick(machine, stalled):
    steps = machine.steps(1, 5, stalls=[stalled])
    run = sampling.Run(None, Strategy.REPLAY, steps, count=3, quick=True)
    assert run.sample() > 0.8 * 0.005


def test_slow_steps_are_not_spent_on_a_lead_in(machine, monkeypatch):
    monkeypatch.setattr(generators, "start", lambda *arguments: machine.steps(1, 200))
    with sampling.warmed(SimpleNamespace(model=None), Job("decode"), [], [None]) as runs:
        warm = len(runs[None].text)
        sampling.take_rounds(runs, 3)
    assert len(runs[None].text) - warm == 3
