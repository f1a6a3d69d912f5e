"""MLX's own kernels are compiled in the background, once for each kind of problem."""

import threading
from dataclasses import replace

import pytest

from autotune.measure import compile_pools
from autotune.measure.child_process import ChildProcess
from autotune.measure.harness import Harness
from autotune.measure.measurer import Measurer
from autotune.ops import registry as operations
from autotune.ops.formats import DTYPES, Quantization
from autotune.ops.matmul.problem import Epilogue, Matmul
from tests.cuda.cards import H100
from tests.search.faults import Script, harness

PLAIN = Matmul(1, 512, 512, quantization=Quantization())
FUSED = replace(PLAIN, epilogue=Epilogue(activation="silu"))


def test_only_the_problems_that_need_a_slow_compile_wait_for_it(monkeypatch):
    compiled, calls = threading.Event(), []

    def call(child, seconds, method, problem):
        calls.append((method.__name__, problem))
        if problem == FUSED:
            compiled.wait()

    for idle in ("start", "wait_until_ready"):
        monkeypatch.setattr(ChildProcess, idle, lambda child: None)
    monkeypatch.setattr(ChildProcess, "call", call)
    warmup = compile_pools.StockWarmup(Harness(H100, ()))
    problems = [PLAIN, replace(PLAIN, n=64), PLAIN.at(4), PLAIN.at(512), FUSED]
    warmup.start(problems, rehearse=True, first=lambda: calls.append("first"))
    assert all(warmup.wait(problem) for problem in problems[:-1])
    assert warmup.busy(replace(FUSED, n=64))
    compiled.set()
    assert warmup.wait(FUSED)
    warmup.start(problems, rehearse=True, first=lambda: calls.append("again"))
    assert calls[0] == "first"
    assert len(calls) == 5
    assert set(calls[1:]) == {
        *(("rehearse", problem) for problem in (PLAIN, PLAIN.at(4), FUSED)),
        ("run_stock", warmup.shrunk(PLAIN.at(512))),
    }


@pytest.mark.parametrize(("compiling", "processes"), [(False, 2), (True, 6)])
def test_more_processes_join_only_when_mlx_is_compiling(monkeypatch, compiling, processes):
    children, together = set(), threading.Barrier(processes)

    def call(child, seconds, method, problem):
        children.add(child)
        together.wait(60)

    for idle in ("start", "wait_until_ready"):
        monkeypatch.setattr(ChildProcess, idle, lambda child: None)
    monkeypatch.setattr(ChildProcess, "call", call)
    monkeypatch.setattr("os.cpu_count", lambda: 16)
    monkeypatch.setattr(compile_pools, "_COMPILING_SECONDS", 0 if compiling else 600)
    problems = [replace(p, dtype=d) for p in (PLAIN, FUSED) for d in DTYPES]
    warmup = compile_pools.StockWarmup(Harness(H100, ()))
    warmup.start(problems, rehearse=True, first=lambda: None)
    assert all(map(warmup.wait, problems))
    assert len(children) == processes and not together.broken


@pytest.mark.parametrize("operation", operations.every().values(), ids=lambda each: each.name)
def test_every_operation_can_be_rehearsed(operation, monkeypatch):
    problem, verified = operation.examples[0], []
    counting = replace(operation, verify=lambda *given: verified.append(given))
    monkeypatch.setitem(operations.every(), operation.name, counting)
    monkeypatch.setattr("autotune.stock.compile", lambda function: function)
    Measurer(harness(Script({}))).rehearse(problem)
    hard_cases = operation.hard_cases(problem, operation.inputs(problem, 0, None))
    assert len(verified) == 1 + len(list(hard_cases))
