"""Gives one tuning run its device lock, child processes, deadline and ceilings."""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from threading import TIMEOUT_MAX
from typing import Concatenate, Self

import mlx.core as mx

from autotune.errors import AutotuneError
from autotune.measure.child_process import Arguments, Failure, Result
from autotune.measure.compile_pools import Compilers, StockWarmup
from autotune.measure.device_lock import DeviceLock
from autotune.measure.harness import Harness
from autotune.measure.measurer import Measurer, in_a_child
from autotune.ops.ceilings import Ceilings
from autotune.ops.problem import Problem
from autotune.results import Status

# Told what is happening now, and the share of the whole run that is done.
Progress = Callable[[str, float], None]

_SETUP_SECONDS = 1800.0
# A trial makes its call some ten times, and a candidate may be several times slower than stock.
_CALLS_ALLOWED = 60
_ATTEMPTS = 3
# A warm-up that finds its kernels in the cache takes less than this.
_CACHED_SECONDS = 3.0
_COMPILING = "MLX is preparing its own kernels, which the first time takes minutes"
# Under a second's work in the slowest of MLX's CPU kernels.
_PROBE_FLOPS = 1e8

_log = logging.getLogger(__name__)


class OutOfTime(Exception):
    """The deadline came first. That says nothing about the candidate. It may give a cause."""


def silent(text: str, done: float) -> None:
    """Show no progress. Long waits are then logged as warnings."""


class Session:
    """Runs measurements on one device. Leaving its `with` block ends every child process."""

    def __init__(self, harness: Harness, progress: Progress = silent) -> None:
        self.harness, self.backend = harness, harness.backend
        self.child, self.compilers = in_a_child(harness), Compilers(harness)
        self.warmup, self.lock = StockWarmup(harness), DeviceLock(harness.backend.device)
        self.progress, self.done, self.topic = progress, 0.0, ""
        # The longest that a search idles for a hot device.
        self.cooling_seconds = 4.0
        self._waited, self._deadline = 0.0, math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.child.stop()
        self.compilers.stop()
        self.warmup.stop()

    def launch(self) -> None:
        """Start the child processes now, so that they get ready while the caller does the same."""
        self.child.start()
        self.warmup.launch()
        self.compilers.launch()

    def release(self) -> None:
        """Free the child's arrays, so that the caller can use the device's memory."""
        if self.child.running:
            with suppress(Failure, OutOfTime):
                self.call(self.harness.trial_seconds, Measurer.release)

    def say(self, text: str) -> None:
        self.progress(self.topic + text, self.done)

    def clock(self) -> float:
        """Read seconds, less those spent waiting for another tuner."""
        return time.monotonic() - self._waited

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    @contextmanager
    def device(self, seconds: float = math.inf) -> Iterator[None]:
        """Keep other tuners off the device. After `seconds`, calls raise `OutOfTime`."""
        began, outer = time.monotonic(), self._deadline
        with self.lock.held(self._announce):
            self._waited += time.monotonic() - began
            self._deadline = min(outer, self.clock() + seconds)
            try:
                yield
            finally:
                self._deadline = outer

    def soon(self, chore: Callable[[], object]) -> None:
        """Do this during the next call, if there is one. On a CPU, do it now."""
        if self.backend.target == mx.gpu:
            self.child.chores.append(chore)
        else:
            chore()

    @contextmanager
    def meanwhile(self, chore: Callable[[], object]) -> Iterator[None]:
        """Do this during the block's first call, or else after the block.

        On a CPU it is always after, since it would take the processor from what is being timed.
        """
        chores = self.child.chores if self.backend.target == mx.gpu else []
        chores.append(chore)
        try:
            yield
        finally:
            if undone := chore in chores:
                chores.remove(chore)
        if undone:
            chore()

    def call(
        self,
        seconds: float,
        method: Callable[Concatenate[Measurer, Arguments], Result],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Run a method of the child's measurer, and again after a fault of the machine's.

        Raises:
            Failure: If it raised, crashed or ran for over `seconds`.
            OutOfTime: If the deadline came first.
        """
        attempts = 0
        while True:
            attempts += 1
            if self.clock() < self._deadline:
                self.child.wait_until_ready()
            if (left := self._deadline - self.clock()) <= 0:
                raise OutOfTime
            try:
                return self.child.call(min(seconds, left), method, *arguments, **keywords)
            except Failure as failure:
                if failure.status is Status.TIMEOUT and left < seconds:
                    raise OutOfTime from None
                if not failure.transient or attempts == _ATTEMPTS:
                    raise

    @cached_property
    def ceilings(self) -> Ceilings:
        _log.info("measuring the device")
        try:
            with self.device():
                return self.call(_SETUP_SECONDS, Measurer.ceilings)
        except Failure as failure:
            raise AutotuneError(f"{self.backend.device} cannot be measured ({failure})") from None

    def estimate(self, problem: Problem) -> float:
        """Estimate stock's seconds for a call without making it. On a GPU this is a lower bound."""
        if self.backend.target == mx.gpu or self.backend.simulated:
            return self.ceilings.floor_us(problem) / 1e6
        # MLX's CPU kernels are anywhere from once to a hundred times their floor.
        if problem.flops < _PROBE_FLOPS or problem.size == 1:
            return 0.0
        return self.call(_SETUP_SECONDS, Measurer.estimate, problem, _PROBE_FLOPS)

    def warm(self, problems: Collection[Problem], rehearse: bool = False) -> None:
        """Have MLX start on its slowest kernels for these problems, or with `rehearse` on all."""
        # The ceilings come first: a process that is starting on the GPU would spoil them.
        self.warmup.start(problems, rehearse, first=lambda: self.ceilings)

    def wait_for_stock(self, problem: Problem) -> None:
        """Let MLX finish compiling its own kernels, which no trial's time limit should count."""
        self.warm([problem])
        if not self.warmup.wait(problem, min(_CACHED_SECONDS, self._deadline - self.clock())):
            self._announce(_COMPILING)
            if not self.warmup.wait(problem, min(self._deadline - self.clock(), TIMEOUT_MAX / 2)):
                raise OutOfTime(f"{_COMPILING}, so give a longer budget")

    def prepare(self, problem: Problem, unrivalled: bool = False) -> tuple[float, float]:
        """Make the problem's arrays. Returns stock's microseconds, and a trial's time limit.

        On a CPU, a lone call times an `unrivalled` problem well enough, and compiles nothing.

        Raises:
            Failure: If stock MLX itself cannot run it.
        """
        self.wait_for_stock(problem)
        self.say(f"{problem}: timing stock")
        if unrivalled and self.backend.name == "cpu":
            stock_us = 1e6 * self.call(_SETUP_SECONDS, Measurer.estimate, problem, math.inf)
        else:
            stock_us = self.call(_SETUP_SECONDS, Measurer.baseline, problem)
        return stock_us, max(self.harness.trial_seconds, _CALLS_ALLOWED * stock_us / 1e6)

    def _announce(self, wait: str) -> None:
        if self.progress is silent:
            _log.warning("mlx-autotune: %s", wait)
        self.progress(wait, self.done)
