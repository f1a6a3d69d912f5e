"""Families with planted faults, and a timer with no clock. The child process imports them too."""

import ctypes
import os
import random
import time
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from pathlib import Path

import mlx.core as mx

from autotune import backends
from autotune.backends.backend import CompileError
from autotune.families import registry
from autotune.families.family import Family
from autotune.measure.harness import Harness
from autotune.measure.session import Session
from autotune.ops.ceilings import Ceilings
from autotune.ops.matmul import expression
from autotune.ops.matmul.problem import Matmul
from autotune.results import STOCK
from autotune.search import tuner
from autotune.search.effort import Effort
from autotune.store.database import open_store

PROBLEM = Matmul(4, 48, 512, "float16")
REAL = registry.serving("cpu", "matmul")
FAULTS = ("none", "crash", "hang", "memory", "killed", "wrong", "nan", "raise", "compile")


def covers_all(problem, backend):
    return None


def faulty_plan(problem, params, backend):
    # A plan is also traced for its digest, in the parent, where no kernel runs.
    fault = "none" if backend.simulated else FAULTS[params["fault"]]
    if fault == "crash":
        ctypes.string_at(0)
    elif fault == "hang":
        if marker := os.environ.get("HANG_MARKER"):
            Path(marker).touch()
        # Holding the interpreter's lock, as a hang inside MLX does.
        ctypes.PyDLL(None).sleep(600)
    elif fault == "memory":
        bytearray(2**50)
    elif fault == "killed":
        os.kill(os.getpid(), 9)
    elif fault == "raise":
        raise RuntimeError("illegal\naddress")
    elif fault == "compile":
        raise CompileError("expected a semicolon")

    def run(operands):
        y, *others = expression.evaluate(problem, operands)
        if fault in ("wrong", "nan"):
            y[1, 17] += 1.0 if fault == "wrong" else float("nan")
        return [y, *others]

    return run


def faulty(*faults):
    space = {"fault": tuple(map(FAULTS.index, faults))}
    return Family("faulty", frozenset(), space, covers_all, faulty_plan, operation="matmul")


@dataclass(frozen=True)
class Script:
    """A timer that reads times from a table, by config or family. Stock takes 100 us.

    `at_m` overrides a candidate's time at one M, and `uncompiled` adds to it outside a compiled
    chain. With `log`, each timed candidate is written there with when it began and ended.
    """

    times: dict
    noise: float = 0.0
    at_m: tuple = (0, 0.0)
    uncompiled: float = 0.0
    pause: float = 0.0
    log: Path | None = None

    def __call__(self, inputs, contender):
        config, value = contender.config, 100.0
        if config != STOCK:
            value = self.times.get(str(config), self.times.get(config.family, 150.0))
            value = self.at_m[1] if inputs.problem.m == self.at_m[0] else value
            value += 0 if contender.compiled else self.uncompiled
            began = time.time()
            time.sleep(self.pause)
            if self.log:
                with self.log.open("a") as file:
                    print(began, time.time(), config, file=file)
        return partial(_noisy, value, self.noise)


def _noisy(value, noise):
    return value * random.lognormvariate(0, noise)


def fixed_ceilings(backend):
    return Ceilings(bandwidth=1e10, flops=1e11, launch_us=1.0)


def slow_launches(backend):
    return replace(fixed_ceilings(backend), launch_us=50.0)


def harness(timer, *families, **changes):
    backend = backends.current()
    made = Harness(backend, families or tuple(REAL.values()), timer, fixed_ceilings)
    return replace(made, **changes)


def tune(harness, problems=(PROBLEM,), **effort):
    with Session(harness) as session, open_store() as store:
        return list(tuner.tune(session, store, dict.fromkeys(problems, 1), Effort(**effort)))


def stored():
    with open_store(create=False) as store:
        return store.entries(), store.trials()


def ones(problem):
    return mx.ones((problem.m, problem.k), mx.float16), mx.ones((problem.n, problem.k), mx.float16)


def erratic(inputs, contender):
    """Every contender is as fast as stock, on a machine whose speed swings at each sample."""
    return cycle([100.0, 170.0, 60.0, 260.0, 80.0, 130.0, 45.0]).__next__


def unfused_is_as_fast(inputs, contender):
    """`upcast` halves the time, whether it makes the whole problem or only the product."""
    rival = "assemble" in getattr(contender.call, "__qualname__", "")
    return partial(_noisy, 50.0 if rival or contender.config != STOCK else 100.0, 0.0)


def wrong_plan(problem, params, backend):
    """It traces as `upcast` does, and so has its digest: this device is what computes wrongly."""
    if backend.simulated:
        return REAL["upcast"].plan(problem, params, backend)
    return faulty_plan(problem, {"fault": FAULTS.index("wrong")}, backend)
