"""Compiles candidates ahead of their trials, in parallel, into the disk cache."""

import contextlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from autotune.measure.child_process import ChildProcess, Failure
from autotune.measure.harness import Harness
from autotune.measure.measurer import Measurer
from autotune.ops.problem import Problem
from autotune.results import Config

_MOST_WORKERS = 16


class Compilers:
    """Processes, since NVRTC is no faster on many threads. Only CUDA has such a cache."""

    def __init__(self, harness: Harness) -> None:
        wanted = harness.backend.name == "cuda" and not harness.backend.simulated
        count = min(os.cpu_count() or 1, _MOST_WORKERS) if wanted else 0
        self._harness, self._workers = harness, [ChildProcess(harness) for _ in range(count)]

    def compile(self, jobs: Sequence[tuple[Problem, Config]]) -> None:
        """Return when all are done, so that no compiler competes with a timing."""
        jobs = [job for job in jobs if self._harness.family(job[1].family).sources]
        workers = self._workers[: len(jobs)]
        if len(workers) < 2:
            return
        idle: SimpleQueue[ChildProcess] = SimpleQueue()
        for worker in workers:
            worker.start()
            idle.put(worker)

        def build(job: tuple[Problem, Config]) -> None:
            worker = idle.get()
            try:
                # The trial meets the same failure again, and records it.
                with contextlib.suppress(Failure):
                    if worker.running:
                        worker.call(self._harness.trial_seconds, Measurer.compile, *job)
            finally:
                idle.put(worker)

        pool = ThreadPoolExecutor(len(workers))
        try:
            list(pool.map(build, jobs))
        finally:
            # After Ctrl-C some may still be compiling; they are worth the second that it takes.
            pool.shutdown(cancel_futures=True)

    def stop(self) -> None:
        for worker in self._workers:
            worker.stop()
