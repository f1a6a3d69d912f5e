"""Compiles CUDA kernels into the disk caches, in other processes, while problems are tuned.

`Compilers` builds our candidates. `StockWarmup` has MLX build its own kernels, which it does on
first use: in seconds for each chain of elementwise steps, and in a minute or two for each
quantized format and tile height.
"""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from autotune.errors import AutotuneError
from autotune.measure.child_process import ChildProcess, Failure
from autotune.measure.harness import Harness
from autotune.measure.measurer import Measurer, in_a_child
from autotune.ops import registry as operations
from autotune.ops.problem import Problem
from autotune.results import STOCK, Config

Candidate = tuple[Problem, Config]

_MOST_COMPILERS = 10
# A timing by the host's clock needs a core for MLX's caller, its scheduler and the driver each.
_RESERVED_CORES = 4
# A compile can take seconds, so one process in this many is kept for urgent jobs.
_KEPT_FREE = 3
_LONGEST_WAIT = threading.TIMEOUT_MAX / 2
_WARMUP_SECONDS = 1800.0
# Several rehearsals hold their arrays at once, beside the problem that is being tuned.
_MEMORY_SHARE = 16
# Each process on the device disturbs the timings, so more join only once a job takes this long.
_FIRST_PROCESSES, _COMPILING_SECONDS = 2, 4.0


class _Pool:
    """Runs each job once, in one of several child processes. A job is a tuple of arguments.

    Attributes:
        available: Whether this back end compiles anything slowly.
    """

    def __init__(self, harness: Harness, wake: bool) -> None:
        self.available = harness.backend.name == "cuda" and not harness.backend.simulated
        self._harness, self._wake = harness, wake
        self._children: list[ChildProcess] = []
        self._keeps_idle_children = True
        self._urgent: deque[Any] = deque()
        self._later: deque[Any] = deque()
        self._begun: set[Any] = set()
        self._done: set[Any] = set()
        self._changed = threading.Condition()

    def stop(self) -> None:
        with self._changed:
            self._urgent.clear()
            self._later.clear()
            self._begun &= self._done
            while self._children:
                self._children.pop().kill()
            self._changed.notify_all()

    def _run(self, child: ChildProcess, *job: Any) -> None:
        raise NotImplementedError

    def _grow(self, count: int) -> None:
        """Have at least this many processes."""
        with self._changed:
            while self.available and len(self._children) < count:
                self._children.append(child := in_a_child(self._harness, self._wake))
                threading.Thread(target=self._serve, args=(child,), daemon=True).start()
            self._changed.notify_all()

    def _serve(self, child: ChildProcess) -> None:
        with child:
            # If it cannot start, its first job finds that out.
            with suppress(OSError):
                child.start()
            while job := self._next(child):
                try:
                    # Tuning meets the same failure again, and reports it.
                    with suppress(Failure, AutotuneError, OSError):
                        self._run(child, *job)
                finally:
                    with self._changed:
                        self._done.add(job)
                        self._changed.notify_all()

    def _next(self, child: ChildProcess) -> Any:
        """Wait for the child's next job, or return None when the child is to end."""
        with self._changed:
            while child in self._children:
                kept_free = self._children.index(child) % _KEPT_FREE == _KEPT_FREE - 1
                if queue := self._urgent or (None if kept_free else self._later):
                    if (job := queue.popleft()) not in self._begun:
                        self._begun.add(job)
                        return job
                elif self._keeps_idle_children:
                    self._changed.wait()
                else:
                    self._children.remove(child)
        return None


class Compilers(_Pool):
    """Compiles candidates ahead of their trials. NVRTC is no faster on many threads.

    With cores to spare they work while candidates are timed. Otherwise, timing waits for them.
    """

    def __init__(self, harness: Harness) -> None:
        super().__init__(harness, wake=False)
        cores = os.cpu_count() or 1
        self._beside_timing = cores >= _RESERVED_CORES + 2
        self._most = min(cores - _RESERVED_CORES * self._beside_timing, _MOST_COMPILERS)

    def launch(self) -> None:
        """Start the processes before there is work for them, if there are cores to spare."""
        if self._beside_timing:
            self._grow(self._most)

    def ahead(self, jobs: Iterable[Candidate]) -> None:
        """Start on candidates that may be needed later."""
        if self.available and self._beside_timing:
            self._submit(jobs, urgent=False)

    def for_graphs(self, problem: Problem, winner: Config, urgent: bool) -> None:
        """Start on a winner's form for a CUDA graph, which a race or a program would wait for."""
        if self.available and self._beside_timing and winner != STOCK:
            self._submit([(problem, winner, True)], urgent)

    def first_ready(self, jobs: Sequence[Candidate], seconds: float = math.inf) -> Candidate | None:
        """Start on all of these, and return the first that is compiled within `seconds`."""
        if not self._beside_timing:
            self.compile(jobs)
        self._submit(jobs, urgent=True)
        with self._changed:
            return self._changed.wait_for(
                lambda: next(filter(self._is_ready, jobs), None), min(seconds, _LONGEST_WAIT)
            )

    def compile(self, jobs: Sequence[Candidate]) -> None:
        """Return when all are done."""
        self._submit(jobs, urgent=True)
        with self._changed:
            self._changed.wait_for(lambda: all(map(self._is_ready, jobs)))

    def forget(self, problem: Problem) -> None:
        """Start on no more of its candidates."""
        with self._changed:
            self._urgent = deque(job for job in self._urgent if job[0] != problem)
            self._later = deque(job for job in self._later if job[0] != problem)

    def _is_ready(self, job: Candidate) -> bool:
        compiles = self.available and self._harness.family(job[1].family).sources
        return not compiles or job in self._done

    def _submit(self, jobs: Iterable[Any], urgent: bool) -> None:
        new = [job for job in jobs if not self._is_ready(job) and job not in self._begun]
        with self._changed:
            if urgent:
                self._urgent.extendleft(reversed(new))
            else:
                self._later.extend(new)
            self._grow(min(self._most, len(self._children) + len(new)))

    def _run(self, child: ChildProcess, *job: Any) -> None:
        child.call(self._harness.trial_seconds, Measurer.compile, *job)


class StockWarmup(_Pool):
    """Runs stock on the device, so that MLX compiles its kernels before they are timed."""

    def __init__(self, harness: Harness) -> None:
        super().__init__(harness, wake=True)
        self._jobs: dict[Hashable, tuple[Callable[[Measurer, Problem], None], Problem]] = {}
        self._most = max(1, (os.cpu_count() or 1) // 2)

    def launch(self) -> None:
        """Start the first processes before there is work for them."""
        self._grow(min(_FIRST_PROCESSES, self._most))

    def start(
        self, problems: Collection[Problem], rehearse: bool, first: Callable[[], object]
    ) -> None:
        """Run each problem's `shrunk` form, and with `rehearse` one problem of each kind.

        If there is anything to run, `first` is called before the device is touched.
        """
        jobs, memory = self._jobs.copy(), self._harness.backend.limits.memory_bytes
        for problem in problems if self.available else ():
            if rehearse and _MEMORY_SHARE * problem.compiled.tuning_bytes < memory:
                jobs.setdefault(_kind(problem), (Measurer.rehearse, problem))
            if small := self.shrunk(problem):
                jobs.setdefault(small, (Measurer.run_stock, small))
        if new := [job for key, job in jobs.items() if key not in self._jobs]:
            first()
        with self._changed:
            self._urgent += new
            # An idle process would go on holding the device's memory.
            self._jobs, self._keeps_idle_children = jobs, False
            self._grow(min(_FIRST_PROCESSES, self._most, len(self._children) + len(new)))

    def busy(self, problem: Problem) -> bool:
        return not self.wait(problem, 0)

    def wait(self, problem: Problem, seconds: float | None = None) -> bool:
        """Wait up to `seconds` for the jobs that the problem needs, and say if all are done."""
        keys = _kind(problem), self.shrunk(problem)
        needed = {self._jobs[key] for key in keys if key in self._jobs}
        with self._changed:
            return self._changed.wait_for(lambda: needed <= self._done, seconds)

    def stop(self) -> None:
        super().stop()
        self._jobs.clear()

    def shrunk(self, problem: Problem) -> Problem | None:
        """Find a tiny problem for which MLX picks the same slow-compiling kernel, if any."""
        backend = self._harness.backend
        return operations.of(problem).cuda_warmup(problem, backend) if self.available else None

    def _run(self, child: ChildProcess, *job: Any) -> None:
        child.wait_until_ready()
        slow = threading.Timer(_COMPILING_SECONDS, self._add_processes)
        slow.daemon = True
        slow.start()
        try:
            child.call(_WARMUP_SECONDS, *job)
        finally:
            slow.cancel()

    def _add_processes(self) -> None:
        self._grow(min(self._most, len(self._children) + len(self._urgent)))


def _kind(problem: Problem) -> Hashable:
    """Make a key that is equal for problems that need the same kernels of MLX's."""
    return problem.operation, problem.kind, problem.step_tokens == 1, problem.size_range[0] == 1
