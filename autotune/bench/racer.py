"""Times a model's steps for a race, in a child process that can be stopped at a deadline."""

import gc
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from typing import Any, Concatenate, NamedTuple

import mlx.core as mx

from autotune.backends.backend import Backend
from autotune.bench import generators, loading, sampling
from autotune.bench.jobs import Job
from autotune.bench.loading import ModelSpec
from autotune.dispatch import dispatcher
from autotune.errors import AutotuneError
from autotune.measure import statistics
from autotune.measure.child_process import Arguments, ChildProcess, Failure, Result
from autotune.results import Strategy
from autotune.search.effort import GRACE_SECONDS

# A race has only to rank, so its warm-up and its samples are shorter than those of `bench`.
_SAMPLE_SHARE = 0.5
_FIRST_ROUNDS, _MOST_ROUNDS = 2, 3 * statistics.LEAST_ROUNDS
# A strategy is out once even its best sample takes this many times the leader's worst. Stock must
# be further behind, since its loss is also the proof that the winner gains.
_BEHIND, _STOCK_BEHIND = 1.2, 1.5
# One stall can hide a real gain of this size in six rounds.
_LIKELY_GAIN = 1.05

_log = logging.getLogger(__name__)


class Timings(NamedTuple):
    """Each strategy's seconds a step, round by round, and why replay is missing if it is.

    A strategy that fell far behind has fewer samples than those that stayed to the end.
    """

    samples: dict[Strategy, list[float]]
    why_not_replayed: str | None


class Racer:
    """Holds one model on the device between requests. `report` is told what it is doing."""

    def __init__(self, report: Callable[[str], None] = _log.info) -> None:
        self._model, self._job, self._report = ExitStack(), ExitStack(), report
        self._held: object = None

    def load(self, model: Any, room: float, database: Path, backend: Backend) -> list[str]:
        """Read the latest winners, and load the model unless it is held already. Give any notes.

        A `ModelSpec` is loaded within `room` bytes, and any other model is used as it is.
        """
        dispatcher.use(database, backend)
        notes: list[str] = []
        if (wanted := (model if isinstance(model, ModelSpec) else id(model), room)) == self._held:
            return notes
        self.release()
        self._report("loading the model")
        if isinstance(model, ModelSpec):
            self._loaded = loading.load_within(model, room, notes.append)
        else:
            self._loaded = loading.on_device(model)
        self._model.callback(delattr, self, "_loaded")
        self._model.enter_context(sampling.measuring(self._loaded))
        self._report("filling its cache")
        self._cache, self._held = loading.filled_cache(self._loaded), wanted
        return notes

    def rehearse(self, job: Job, strategy: Strategy) -> None:
        """Take a job's first steps, so that MLX compiles the kernels that its race will need."""
        self._report(f"rehearsing {job}, {sampling.TITLES[strategy]}")
        with closing(generators.start(self._loaded, job, self._cache)) as steps:
            sampling.Run(self._loaded.model, strategy, steps).seconds(sampling.FIRST_STEPS)
        mx.clear_cache()
        self._report("waiting")

    def race(self, job: Job, deadline: float) -> Timings:
        """Time every strategy in turn, for as many rounds as the verdict is in doubt."""
        how = sampling.strategies(), _SAMPLE_SHARE, deadline + GRACE_SECONDS, self._report
        with (
            loading.failing_plainly(),
            sampling.warmed(self._loaded, job, self._cache, *how) as runs,
        ):
            samples = {each: runs[each].samples for each in _as_asked(runs)}
            left, began = list(samples), time.monotonic()
            for rounds in range(1, _MOST_ROUNDS + 1):
                sampling.take_rounds({each: runs[each] for each in left}, 1)
                if rounds >= _FIRST_ROUNDS and len(left := _contenders(samples, left)) == 1:
                    break
                if rounds % statistics.LEAST_ROUNDS == 0:
                    if 2 * time.monotonic() - began > deadline or _is_decided(samples, left):
                        break
                    began = time.monotonic()
        mx.clear_cache()
        self._report(f"done after {rounds} rounds")
        raced = {each: samples[each] for each in _as_asked(runs) if each in samples}
        return Timings(raced, runs[Strategy.REPLAY].why_not_replayed)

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
        if self._held:
            self._cache, self._held = [], None
            gc.collect()
            mx.clear_cache()


def _as_asked(runs: Mapping[sampling.Forced, sampling.Run]) -> list[Strategy]:
    """List the strategies whose latest step did not fall back to another."""
    return [s for s in sampling.strategies() if not (s.replays and runs[s].why_not_replayed)]


def _contenders(
    samples: Mapping[Strategy, Sequence[float]], left: list[Strategy]
) -> list[Strategy]:
    """List the strategies that could still win."""
    worst = max(samples[min(left, key=lambda each: median(samples[each]))])
    margins = {each: _STOCK_BEHIND if each is Strategy.STOCK else _BEHIND for each in left}
    return [each for each in left if min(samples[each]) < margins[each] * worst]


def _is_decided(samples: Mapping[Strategy, Sequence[float]], left: list[Strategy]) -> bool:
    if Strategy.STOCK not in left:
        return True
    gains = (statistics.ratio(samples[Strategy.STOCK], samples[each]) for each in left)
    best = max(gains, key=lambda gain: gain.middle)
    return best.low > 1 or best.middle < _LIKELY_GAIN


class RacerProcess:
    """Calls a `Racer` in a child process that has these environment variables.

    Unless it is `apart`, the racer is in this process, as it must be for a loaded model.
    """

    def __init__(self, variables: Mapping[str, int] | None = None, apart: bool = True) -> None:
        settings = {name: str(value) for name, value in (variables or {}).items()}
        self._child = ChildProcess(_in_child, settings) if apart else None
        self._racer, self._deadline, self._reported = Racer(), math.inf, ""
        self._thread, self._ahead = futures.ThreadPoolExecutor(1), list[futures.Future[Any]]()
        if self._child:
            self._child.check = self._check

    @property
    def busy(self) -> bool:
        """Whether it is still at work that was given `ahead`."""
        return not all(future.done() for future in self._ahead)

    def start(self) -> None:
        """Launch the child without waiting for it."""
        if self._child and not self.busy:
            self._child.start()

    def ahead(self, method: Callable[..., object], *arguments: object) -> None:
        """Have the child run a method meanwhile. Any failure is left for the race to meet again."""
        if child := self._child:
            self.start()
            self._deadline = math.inf
            # A failure ends the child, and with it the model that later methods need.
            self._ahead.append(
                self._thread.submit(
                    lambda: child.running and child.call(math.inf, method, *arguments)
                )
            )

    def call(
        self,
        deadline: float,
        method: Callable[Concatenate[Racer, Arguments], Result],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Run a method of the racer. A child is killed soon after the `time.monotonic` deadline."""
        if not self._child:
            return method(self._racer, *arguments, **keywords)
        self._finish_by(deadline + GRACE_SECONDS)
        try:
            return self._child.call(math.inf, method, *arguments, **keywords)
        except Failure as failure:
            raise AutotuneError(failure.detail) from None

    def release(self, deadline: float) -> None:
        """Free the model's memory, and keep the child for the next race."""
        if not self._child or self._child.running:
            self.call(deadline, Racer.release)

    def stop(self) -> None:
        if self._child:
            self._child.kill()
            self._finish_by(-math.inf)
            self._child.stop()

    def _finish_by(self, deadline: float) -> None:
        """Drop the work ahead that has not begun, and wait for the rest until the deadline."""
        self._deadline = deadline
        futures.wait([future for future in reversed(self._ahead) if not future.cancel()])
        self._ahead = []

    def _check(self) -> None:
        if self._child and (text := self._child.progress) not in ("", self._reported):
            self._reported = text
            _log.info("the racing process: %s", text)
        if time.monotonic() > self._deadline:
            raise AutotuneError("its time ran out")


def _in_child(report: Callable[[str], None]) -> Racer:
    """Import mlx-lm and open the device at once, which takes seconds that the search can use."""
    loading.import_mlx_lm()
    mx.eval(mx.zeros(1) + 1)
    report("started")
    return Racer(report)
