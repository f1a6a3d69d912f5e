"""Compiles candidates ahead of their trials, in parallel, into the disk cache."""

import contextlib
import math
import os
import threading
from collections import deque
from collections.abc import Iterable, Sequence

from autotune.errors import AutotuneError
from autotune.measure.child_process import ChildProcess, Failure
from autotune.measure.harness import Harness
from autotune.measure.measurer import Measurer, in_a_child
from autotune.ops.problem import Problem
from autotune.results import Config

Job = tuple[Problem, Config]

_MOST_PROCESSES = 10
# A timing by the host's clock needs a core for MLX's caller, its scheduler and the driver each.
_RESERVED_CORES = 4
# A compile can take seconds, so one process in this many is kept for what is wanted now.
_KEPT_FREE = 3
_LONGEST_WAIT = threading.TIMEOUT_MAX / 2


class Compilers:
    """Compiles CUDA kernels in a pool of processes, since NVRTC is no faster on many threads.

    With cores to spare they work while candidates are timed. Otherwise, timing waits for them.
    """

    def __init__(self, harness: Harness) -> None:
        cores = os.cpu_count() or 1
        self.available = harness.backend.name == "cuda" and not harness.backend.simulated
        self._beside_timing = cores >= _RESERVED_CORES + 2
        self._count = min(cores - _RESERVED_CORES * self._beside_timing, _MOST_PROCESSES)
        self._harness = harness
        self._children: list[ChildProcess] = []
        self._queue: deque[Job] = deque()
        self._later: deque[Job] = deque()
        self._begun: set[Job] = set()
        self._done: set[Job] = set()
        self._changed = threading.Condition()

    def start(self) -> None:
        """Launch the processes before there is work for them, if there are cores to spare."""
        if self.available and self._beside_timing:
            with self._changed:
                self._launch(self._count)

    def ahead(self, jobs: Iterable[Job]) -> None:
        """Start on candidates that may be wanted later."""
        if self._beside_timing:
            self._submit(jobs, urgent=False)

    def first_ready(self, jobs: Sequence[Job], seconds: float = math.inf) -> Job | None:
        """Start on all of these, and return the first that is compiled within `seconds`."""
        if not self._beside_timing:
            self.compile(jobs)
        self._submit(jobs, urgent=True)
        with self._changed:
            self._changed.wait_for(
                lambda: any(map(self._is_ready, jobs)), min(seconds, _LONGEST_WAIT)
            )
            return next(filter(self._is_ready, jobs), None)

    def compile(self, jobs: Sequence[Job]) -> None:
        """Return when all are done."""
        self._submit(jobs, urgent=True)
        with self._changed:
            self._changed.wait_for(lambda: all(map(self._is_ready, jobs)))

    def forget(self, problem: Problem) -> None:
        """Start on no more of its candidates."""
        with self._changed:
            self._queue, self._later = (
                deque(job for job in queue if job[0] != problem)
                for queue in (self._queue, self._later)
            )

    def stop(self) -> None:
        with self._changed:
            children, self._children = self._children, []
            self._queue.clear()
            self._later.clear()
            self._begun &= self._done
            self._changed.notify_all()
        for child in children:
            child.kill()

    def _is_ready(self, job: Job) -> bool:
        compiles = self.available and self._harness.family(job[1].family).sources
        return not compiles or job in self._done

    def _submit(self, jobs: Iterable[Job], urgent: bool) -> None:
        if not self.available:
            return
        wanted = [job for job in jobs if not self._is_ready(job) and job not in self._begun]
        with self._changed:
            if urgent:
                self._queue.extendleft(reversed(wanted))
            else:
                self._later.extend(wanted)
            self._launch(min(self._count, len(self._children) + len(wanted)))
            self._changed.notify_all()

    def _launch(self, count: int) -> None:
        while len(self._children) < count:
            self._children.append(child := in_a_child(self._harness, wake=False))
            threading.Thread(target=self._serve, args=(child,), daemon=True).start()

    def _serve(self, child: ChildProcess) -> None:
        with child:
            # If it cannot start, its first job finds that out.
            with contextlib.suppress(OSError):
                child.start()
            while job := self._next(child):
                try:
                    # The trial meets the same failure again, and records it.
                    with contextlib.suppress(Failure, AutotuneError):
                        child.call(self._harness.trial_seconds, Measurer.compile, *job)
                finally:
                    with self._changed:
                        self._done.add(job)
                        self._changed.notify_all()

    def _next(self, child: ChildProcess) -> Job | None:
        """Wait for the next job. Returns None after `stop`."""
        with self._changed:
            while child in self._children:
                kept_free = self._children.index(child) % _KEPT_FREE == _KEPT_FREE - 1
                if not (queue := self._queue or (None if kept_free else self._later)):
                    self._changed.wait()
                elif (job := queue.popleft()) not in self._begun:
                    self._begun.add(job)
                    return job
        return None
