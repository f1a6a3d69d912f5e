"""Has MLX compile its own slow kernels in the background, while other problems are tuned.

On CUDA, MLX builds a tiled quantized kernel for each format and tile height on first use. That
takes a minute or two, once: the result stays in MLX's disk cache.
"""

import contextlib
import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from autotune.errors import AutotuneError
from autotune.measure.child_process import ChildProcess, Failure
from autotune.measure.harness import Harness
from autotune.measure.measurer import Measurer
from autotune.ops import registry as operations
from autotune.ops.problem import Problem

_SECONDS = 1800.0


class StockWarmup:
    def __init__(self, harness: Harness) -> None:
        self._harness = harness
        self._pool = ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 3))
        self._jobs: dict[Problem | None, Future[None]] = {}
        self._children: list[ChildProcess] = []

    def start(self, problems: Iterable[Problem]) -> None:
        for small in map(self.stand_in, problems):
            if small and small not in self._jobs:
                self._children.append(child := ChildProcess(self._harness))
                self._jobs[small] = self._pool.submit(_run, child, small)

    def busy(self, problem: Problem) -> bool:
        job = self._jobs.get(self.stand_in(problem))
        return job is not None and not job.done()

    def wait(self, problem: Problem) -> None:
        wait([self._jobs[self.stand_in(problem)]])

    def stop(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for child in self._children:
            child.kill()

    def stand_in(self, problem: Problem) -> Problem | None:
        """A tiny problem for which MLX picks the same compiled kernel, if it picks one."""
        return operations.of(problem).stock_warmup(problem, self._harness.backend)


def _run(child: ChildProcess, problem: Problem) -> None:
    # If stock cannot run this, the problem itself will say so.
    with child, contextlib.suppress(Failure, AutotuneError):
        child.call(_SECONDS, Measurer.run_stock, problem)
