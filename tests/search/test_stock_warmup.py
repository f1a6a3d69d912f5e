"""MLX's own kernels are compiled in the background, once for each kind of problem."""

import threading
from dataclasses import replace

import pytest

from autotune.measure import stock_warmup
from autotune.measure.child_process import ChildProcess
from autotune.measure.harness import Harness
from autotune.measure.measurer import Measurer
from autotune.ops import registry as operations
from autotune.ops.formats import Quantization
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

    monkeypatch.setattr(ChildProcess, "start", lambda child: None)
    monkeypatch.setattr(ChildProcess, "call", call)
    warmup = stock_warmup.StockWarmup(Harness(H100, ()))
    problems = [PLAIN, replace(PLAIN, n=64), PLAIN.at(4), PLAIN.at(512), FUSED]
    warmup.start(problems, rehearse=True, first=lambda: calls.append("first"))
    assert all(warmup.wait(problem) for problem in problems[:-1])
    assert warmup.busy(replace(FUSED, n=64))
    compiled.set()
    warmup.settle(60)
    assert not warmup.busy(FUSED)
    warmup.start(problems, rehearse=True, first=lambda: calls.append("again"))
    assert calls[0] == "first"
    assert len(calls) == 5
    assert set(calls[1:]) == {
        *(("rehearse", problem) for problem in (PLAIN, PLAIN.at(4), FUSED)),
        ("run_stock", warmup.stand_in(PLAIN.at(512))),
    }


@pytest.mark.parametrize("operation", operations.every().values(), ids=lambda each: each.name)
def test_every_operation_can_be_rehearsed(operation, monkeypatch):
    problem, verified = operation.examples[0], []
    counting = replace(operation, verify=lambda *given: verified.append(given))
    monkeypatch.setitem(operations.every(), operation.name, counting)
    monkeypatch.setattr("autotune.stock.compile", lambda function: function)
    Measurer(harness(Script({}))).rehearse(problem)
    hard_cases = operation.hard_cases(problem, operation.inputs(problem, 0, None))
    assert len(verified) == 1 + len(list(hard_cases))
