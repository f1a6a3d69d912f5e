"""One run's hold on a device: its lock, its child processes and its measured ceilings."""

import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from autotune.errors import AutotuneError
from autotune.measure.child_process import ChildProcess, Failure
from autotune.measure.harness import Harness
from autotune.measure.measurer import Measurer
from autotune.measure.precompiling import Compilers
from autotune.measure.stock_warmup import StockWarmup
from autotune.ops.ceilings import Ceilings
from autotune.ops.problem import Problem

# Told what is happening now, and the share of the whole run that is done.
Progress = Callable[[str, float], None]

_SETUP_SECONDS = 1800.0
# A trial runs its product some ten times, and a candidate may be several times slower than stock.
_PRODUCTS_ALLOWED = 60


def silent(text: str, done: float) -> None:
    """A `Progress` that shows nothing."""


class Session:
    """A context manager: leaving it ends every child process."""

    def __init__(self, harness: Harness, progress: Progress = silent) -> None:
        self.harness, self.backend = harness, harness.backend
        self.worker, self.compilers = ChildProcess(harness), Compilers(harness)
        self.warmup = StockWarmup(harness)
        self.done = 0.0
        self._progress, self._waited = progress, 0.0
        self._lock = FileLock(_lock_path(harness), mode=0o666)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.worker.stop()
        self.compilers.stop()
        self.warmup.stop()

    def say(self, text: str) -> None:
        self._progress(text, self.done)

    def clock(self) -> float:
        """Seconds, not counting those spent waiting for another tuner or for MLX's compiler."""
        return time.monotonic() - self._waited

    @contextmanager
    def device(self) -> Iterator[None]:
        """Keep other tuners off the device: each would spoil the other's timings."""
        began = time.monotonic()
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            self.say("waiting for another tuner to leave the device")
            self._lock.acquire()
        self._waited += time.monotonic() - began
        try:
            yield
        finally:
            self._lock.release()

    @cached_property
    def ceilings(self) -> Ceilings:
        try:
            with self.device():
                return self.worker.call(_SETUP_SECONDS, Measurer.ceilings)
        except Failure as failure:
            raise AutotuneError(f"{self.backend.device} cannot be measured ({failure})") from None

    def warm(self, problems: Collection[Problem]) -> None:
        """Have MLX start on the kernels of its own that these problems need."""
        if any(map(self.warmup.stand_in, problems)):
            # These are measured first: a process that is starting on the GPU would spoil them.
            _ = self.ceilings
            self.warmup.start(problems)

    def wait_for_stock(self, problem: Problem) -> None:
        """Let MLX finish compiling its own kernel, which no budget or time limit should count."""
        self.warm([problem])
        if self.warmup.busy(problem):
            began = time.monotonic()
            self.say(
                f"{problem}: MLX is preparing its own kernel, which the first time takes minutes"
            )
            self.warmup.wait(problem)
            self._waited += time.monotonic() - began

    def prepare(self, problem: Problem, seconds: float = _SETUP_SECONDS) -> tuple[float, float]:
        """Stage the problem. Returns stock's time in microseconds, and a trial's time limit.

        Raises:
            Failure: If stock MLX itself cannot run it within `seconds`.
        """
        self.wait_for_stock(problem)
        stock_us = self.worker.call(min(seconds, _SETUP_SECONDS), Measurer.baseline, problem)
        return stock_us, max(self.harness.trial_seconds, _PRODUCTS_ALLOWED * stock_us / 1e6)


def _lock_path(harness: Harness) -> Path:
    """One file for each physical device, whichever user or database the tuner has."""
    device = harness.backend.device
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] * (device.backend == "cuda")
    name = hashlib.sha256(f"{device}{card}".encode()).hexdigest()[:16]
    return Path(tempfile.gettempdir(), f"mlx-autotune-{name}.lock")
