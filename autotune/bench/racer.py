"""Times a model's steps for a race, in a child process that can be stopped at a deadline."""

import gc
import math
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import mlx.core as mx

from autotune.backends.backend import Backend
from autotune.bench import loading, sampling
from autotune.bench.jobs import Job
from autotune.bench.loading import ModelSpec
from autotune.dispatch import dispatcher
from autotune.errors import AutotuneError
from autotune.measure import statistics
from autotune.measure.child_process import ChildProcess, Failure
from autotune.results import Status, Strategy

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Work that is under way at the deadline may go on for this long.
_GRACE_SECONDS = 2.5
# A race has only to rank, so its samples are shorter than those of `bench`.
_SAMPLE_SHARE = 0.5
_MOST_ROUNDS = 3 * statistics.LEAST_ROUNDS
# One stall can hide a real gain of this size in six rounds.
_LIKELY_GAIN = 1.05


class Timings(NamedTuple):
    """Each strategy's seconds a step, round by round, and why replay is missing if it is."""

    samples: dict[Strategy, list[float]]
    why_not_replayed: str | None


class Racer:
    """Holds one model on the device between requests."""

    def __init__(self) -> None:
        self._model, self._job = ExitStack(), ExitStack()

    def load(self, model: Any, room: float, database: Path, backend: Backend) -> list[str]:
        """Load a `ModelSpec` within `room` bytes, or take a loaded model. Give any notes."""
        self.release()
        dispatcher.use(database, backend)
        notes: list[str] = []
        if isinstance(model, ModelSpec):
            self._loaded = loading.load_within(model, room, notes.append)
        else:
            self._loaded = loading.on_device(model)
        self._model.callback(delattr, self, "_loaded")
        self._model.enter_context(sampling.measuring(self._loaded))
        self._cache = loading.filled_cache(self._loaded)
        return notes

    def race(self, job: Job, deadline: float) -> Timings:
        """Time every strategy in turn, for more rounds while noise hides a likely gain."""
        how = list(Strategy), _SAMPLE_SHARE, deadline + _GRACE_SECONDS
        with (
            loading.failing_plainly(),
            sampling.warmed(self._loaded, job, self._cache, *how) as runs,
        ):
            for _ in range(0, _MOST_ROUNDS, statistics.LEAST_ROUNDS):
                began = time.monotonic()
                sampling.take_rounds(runs, statistics.LEAST_ROUNDS)
                if 2 * time.monotonic() - began > deadline or _is_decided(runs):
                    break
        mx.clear_cache()
        why_not_replayed = runs[Strategy.REPLAY].why_not_replayed
        raced = (each for each in Strategy if each is not Strategy.REPLAY or not why_not_replayed)
        return Timings({strategy: runs[strategy].samples for strategy in raced}, why_not_replayed)

    def begin(self, job: Job) -> None:
        """Warm a job up as `patch()` would run it, so that `sample` can time it."""
        self._job.close()
        warmed = sampling.warmed(self._loaded, job, self._cache, [None], _SAMPLE_SHARE)
        self._run = self._job.enter_context(warmed)[None]
        self._job.callback(delattr, self, "_run")

    def sample(self) -> tuple[float, int]:
        """Give the seconds of one step of the job that was begun, and the most memory it took."""
        mx.reset_peak_memory()
        return self._run.sample(), mx.get_peak_memory()

    def release(self) -> None:
        """Free the model's memory, which the search needs."""
        self._job.close()
        self._model.close()
        self._cache = []
        gc.collect()
        mx.clear_cache()


def _is_decided(runs: Mapping[sampling.Forced, sampling.Run]) -> bool:
    stock = runs[Strategy.STOCK].samples
    gains = (statistics.ratio(stock, run.samples) for run in runs.values())
    best = max(gains, key=lambda gain: gain.middle)
    return best.low > 1 or best.middle < _LIKELY_GAIN


class RacerProcess:
    """Calls a `Racer` in a child process that has these environment variables.

    Unless it is `apart`, the racer is in this process, as it must be for a loaded model.
    """

    def __init__(self, variables: Mapping[str, int] | None = None, apart: bool = True) -> None:
        settings = {name: str(value) for name, value in (variables or {}).items()}
        self._child = ChildProcess(_in_child, settings) if apart else None
        self._racer, self._used = Racer(), False

    def start(self) -> None:
        """Launch the child without waiting for it."""
        if self._child:
            self._child.start()

    def call(
        self,
        deadline: float,
        method: Callable[Concatenate[Racer, Arguments], Result],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Run a method of the racer. A child is killed soon after the `time.monotonic` deadline."""
        self._used = True
        if not self._child:
            return method(self._racer, *arguments, **keywords)
        self._child.wait_until_ready()
        seconds = max(0, deadline + _GRACE_SECONDS - time.monotonic())
        try:
            return self._child.call(seconds, method, *arguments, **keywords)
        except Failure as failure:
            late = failure.status is Status.TIMEOUT
            raise AutotuneError("its time ran out" if late else failure.detail) from None

    def release(self) -> None:
        """Free the model's memory, and keep the child for the next race."""
        if self._used and (not self._child or self._child.running):
            self.call(math.inf, Racer.release)
        self._used = False

    def stop(self) -> None:
        if self._child:
            self._child.stop()


def _in_child(progress: object) -> Racer:
    """Import mlx-lm and open the device at once, which takes seconds that the search can use."""
    import mlx_lm.generate  # noqa: F401

    mx.eval(mx.zeros(1) + 1)
    return Racer()
