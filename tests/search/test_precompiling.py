"""Candidates are compiled beside the timings, and a slow compile holds up no other."""

import threading

from autotune.measure import compile_pools, harness
from autotune.measure.child_process import ChildProcess
from autotune.results import Config
from tests.cuda.cards import H100
from tests.search import virtual
from tests.search.faults import PROBLEM

SLOW, QUICK = ((PROBLEM, Config.of("cuda_skinny", {"warps": warps})) for warps in (1, 2))


def test_whichever_is_compiled_first_is_offered_and_none_is_compiled_twice(monkeypatch):
    finished, compiled = threading.Event(), []

    def call(child, seconds, method, *job):
        compiled.append(job)
        if job == SLOW:
            finished.wait()

    monkeypatch.setattr("os.cpu_count", lambda: 16)
    monkeypatch.setattr(ChildProcess, "start", lambda child: None)
    monkeypatch.setattr(ChildProcess, "call", call)
    compilers = compile_pools.Compilers(harness.for_backend(H100))
    compilers.ahead([SLOW, QUICK])
    assert compilers.first_ready([SLOW, QUICK]) == QUICK
    assert compilers.first_ready([SLOW], seconds=-1) is None
    finished.set()
    assert compilers.first_ready([SLOW]) == SLOW
    compilers.stop()
    assert sorted(compiled, key=str) == [SLOW, QUICK]


def test_work_for_later_leaves_room_for_work_now_and_is_dropped_with_its_problem(monkeypatch):
    finished, compiled, other = threading.Event(), [], PROBLEM.at(9)

    def call(child, seconds, method, problem, config):
        compiled.append(problem)
        if problem == other:
            finished.wait()

    monkeypatch.setattr("os.cpu_count", lambda: 16)
    monkeypatch.setattr(ChildProcess, "start", lambda child: None)
    monkeypatch.setattr(ChildProcess, "call", call)
    compilers = compile_pools.Compilers(harness.for_backend(H100))
    compilers.ahead((other, Config.of("cuda_skinny", {"warps": warps})) for warps in range(40))
    assert compilers.first_ready([QUICK], seconds=60) == QUICK
    compilers.forget(other)
    finished.set()
    compilers.compile([SLOW])
    compilers.stop()
    assert compiled.count(other) <= 7


def test_lent_winners_are_compiled_long_before_their_turns(monkeypatch):
    device, asked = virtual.Device(), {}

    def ahead(compilers, jobs):
        for problem, config in jobs:
            asked.setdefault((problem, config.family), len(device.reached))

    monkeypatch.setattr(compile_pools.Compilers, "available", True, raising=False)
    monkeypatch.setattr(compile_pools.Compilers, "__init__", lambda *arguments: None)
    for name in ("stop", "forget"):
        monkeypatch.setattr(compile_pools.Compilers, name, lambda *arguments: None)
    monkeypatch.setattr(compile_pools.Compilers, "first_ready", lambda self, jobs, _: jobs[0])
    monkeypatch.setattr(compile_pools.Compilers, "ahead", ahead)
    band = [PROBLEM.at(m) for m in range(9, 17)]
    outcomes = virtual.tune(device, band)
    assert [outcome.entry.config.family for outcome in outcomes] == ["upcast"] * 8
    assert max(asked[problem, "upcast"] for problem in band) == 1
