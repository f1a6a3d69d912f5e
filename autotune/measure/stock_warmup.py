"""Has MLX compile its own kernels in the background, while other problems are tuned.

On CUDA, MLX builds a kernel on first use for each chain of elementwise steps, which takes
seconds, and for each quantized format and tile height, which takes a minute or two. The result
stays in MLX's disk cache, which all processes share.
"""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple

from autotune.errors import AutotuneError
from autotune.measure.child_process import ChildProcess, Failure
from autotune.measure.harness import Harness
from autotune.measure.measurer import Measurer, in_a_child
from autotune.ops import registry as operations
from autotune.ops.problem import Problem

_SECONDS = 1800.0
# Several rehearsals hold their arrays at once, beside the problem that is being tuned.
_MEMORY_SHARE = 16
# Each process on the device disturbs the timings, so more join only once a job takes this long.
_FIRST_PROCESSES, _COMPILING_SECONDS = 2, 4.0


class _Job(NamedTuple):
    method: Callable[[Measurer, Problem], None]
    problem: Problem
    done: threading.Event


class StockWarmup:
    def __init__(self, harness: Harness) -> None:
        self._harness = harness
        self._jobs: dict[Hashable, _Job] = {}
        self._queue: deque[_Job] = deque()
        self._idle: list[ChildProcess] = []
        self._working: list[ChildProcess] = []
        self._lock = threading.Lock()
        self._on_cuda = harness.backend.name == "cuda" and not harness.backend.simulated
        self._most = max(1, (os.cpu_count() or 1) // 2)

    def launch(self) -> None:
        """Start the first processes before there is work for them."""
        while self._on_cuda and len(self._idle) < min(_FIRST_PROCESSES, self._most):
            self._idle.append(child := in_a_child(self._harness))
            child.start()

    def start(
        self, problems: Collection[Problem], rehearse: bool, first: Callable[[], object]
    ) -> None:
        """Run each problem's stand-in, and with `rehearse` one problem of each kind.

        If there is anything to run, `first` is called before the device is touched.
        """
        backend = self._harness.backend
        rehearse = rehearse and self._on_cuda
        new: dict[Hashable, _Job] = {}
        for problem in problems:
            if (
                rehearse
                and _MEMORY_SHARE * problem.compiled.tuning_bytes < backend.limits.memory_bytes
            ):
                new.setdefault(_kind(problem), _Job(Measurer.rehearse, problem, threading.Event()))
            if small := self.stand_in(problem):
                new.setdefault(small, _Job(Measurer.run_stock, small, threading.Event()))
        new = {key: job for key, job in new.items() if key not in self._jobs}
        if new:
            first()
            self._jobs |= new
            self._queue += new.values()
            self._employ(min(_FIRST_PROCESSES, self._most))
        while self._idle:
            self._idle.pop().stop()

    def busy(self, problem: Problem) -> bool:
        return not self.wait(problem, 0)

    def wait(self, problem: Problem, seconds: float | None = None) -> bool:
        """Wait up to `seconds` for each job that the problem needs, and say if all are done."""
        jobs = (self._jobs.get(key) for key in (_kind(problem), self.stand_in(problem)))
        return all(job.done.wait(seconds) for job in jobs if job)

    def stop(self) -> None:
        with self._lock:
            self._queue.clear()
            self._jobs.clear()
            for child in self._working:
                child.kill()
        while self._idle:
            self._idle.pop().stop()

    def stand_in(self, problem: Problem) -> Problem | None:
        """Find a tiny problem for which MLX picks the same slow-compiling kernel, if any."""
        return operations.of(problem).stock_warmup(problem, self._harness.backend)

    def _employ(self, count: int) -> None:
        with self._lock:
            for _ in range(min(count - len(self._working), len(self._queue))):
                child = self._idle.pop() if self._idle else in_a_child(self._harness)
                self._working.append(child)
                threading.Thread(target=self._serve, args=(child,), daemon=True).start()

    def _next(self, child: ChildProcess) -> _Job | None:
        with self._lock:
            if self._queue:
                child.start()
                return self._queue.popleft()
            self._working.remove(child)
            return None

    def _serve(self, child: ChildProcess) -> None:
        with child:
            while job := self._next(child):
                slow = threading.Timer(_COMPILING_SECONDS, self._employ, [self._most])
                slow.daemon = True
                try:
                    # If stock cannot run this, the problem itself will say so.
                    with contextlib.suppress(Failure, AutotuneError):
                        child.wait_until_ready()
                        slow.start()
                        child.call(_SECONDS, job.method, job.problem)
                finally:
                    slow.cancel()
                    job.done.set()


def _kind(problem: Problem) -> Hashable:
    """Make a key that is equal for problems that need the same kernels of MLX's."""
    return problem.operation, problem.kind, problem.step_tokens == 1, problem.size_range[0] == 1
