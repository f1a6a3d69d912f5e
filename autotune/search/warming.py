"""Has MLX compile its own slow kernels in the background, while other problems are tuned.

On CUDA, MLX builds a tiled quantized kernel for each format and tile height on first use. That
takes a minute or two, once: the result stays in MLX's disk cache.
"""

import contextlib
import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace

from autotune.errors import AutotuneError
from autotune.problem import Epilogue, Problem
from autotune.search.rig import Rig
from autotune.search.workbench import Workbench
from autotune.search.worker import Failure, Worker

_SECONDS = 1800.0
# MLX's vector kernels, which need no compiling, take fewer rows than this.
_LEAST_TILED_M = 8
_TILE_HEIGHTS = (16, 32, 64)
_ALIGNMENT = 128


class Warmer:
    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._pool = ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 3))
        self._jobs: dict[Problem | None, Future[None]] = {}
        self._workers: list[Worker] = []

    def start(self, problems: Iterable[Problem]) -> None:
        for small in map(self.stand_in, problems):
            if small and small not in self._jobs:
                self._workers.append(worker := Worker(self._rig))
                self._jobs[small] = self._pool.submit(_run, worker, small)

    def busy(self, problem: Problem) -> bool:
        job = self._jobs.get(self.stand_in(problem))
        return job is not None and not job.done()

    def wait(self, problem: Problem) -> None:
        wait([self._jobs[self.stand_in(problem)]])

    def stop(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.kill()

    def stand_in(self, problem: Problem) -> Problem | None:
        """A tiny problem for which MLX picks the same compiled kernel, if it picks one."""
        backend, rows = self._rig.backend, problem.m * problem.batch
        tiled = rows >= _LEAST_TILED_M or problem.layout != "nt"
        if backend.name != "cuda" or backend.simulated or not (problem.quantization and tiled):
            return None
        m = next((height for height in _TILE_HEIGHTS if problem.m <= height), _TILE_HEIGHTS[-1])
        n, k = (4 * _ALIGNMENT + size % _ALIGNMENT for size in (problem.widths[0], problem.k))
        return replace(problem, m=m, n=n, k=k, batch=1, group=(), epilogue=Epilogue())


def _run(worker: Worker, problem: Problem) -> None:
    # If stock cannot run this, the problem itself will say so.
    with worker, contextlib.suppress(Failure, AutotuneError):
        worker.call(_SECONDS, Workbench.run_stock, problem)
