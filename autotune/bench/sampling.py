"""Times one job under several strategies, which take turns.

A generator builds the next step while the device runs this one, so the slower of host and device
sets its pace. A step that is timed alone costs their sum, which flatters a faster kernel.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from autotune.bench import generators
from autotune.bench.jobs import Job
from autotune.bench.loading import LoadedModel, failing_plainly
from autotune.dispatch import background
from autotune.errors import AutotuneError
from autotune.lm import caches
from autotune.lm.model_hook import forced, keeping_captures, why_not_replayed
from autotune.measure import statistics, timing
from autotune.patching import hooks
from autotune.results import Strategy
from autotune.workloads.caches import Cache

# A strategy to force, or None for whichever one `patch()` chooses.
Forced = Strategy | None

TITLES: dict[Forced, str] = {
    Strategy.STOCK: "stock",
    None: "patch()",
    Strategy.TUNED: "tuned calls",
    Strategy.REPLAY: "replay",
    Strategy.GRAPH: "CUDA graph",
}

_SAMPLE_SECONDS, _MOST_STEPS = 0.1, 32
# A GPU's clocks, and MLX's caches of buffers and graphs, take some tens of steps to settle.
_WINDOW, _STEADY, _WARM_SECONDS, _MOST_WINDOWS = 6, 1.04, 0.5, 8
# The first step compiles kernels, and the second is traced for replay.
FIRST_STEPS = 2
# Steps this long are not bound by the host, and need neither a lead-in nor many rounds.
_LONG_SECONDS = 0.05
# After a change of strategy, these steps are not timed, since a replay borrows its caches anew.
_LEAD_IN = 2
# The steps that each strategy takes in a close race, if they are long.
FEWEST_STEPS = FIRST_STEPS + 1 + statistics.LEAST_ROUNDS

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class Run:
    """Holds one strategy's generator, which rests while the others run.

    Attributes:
        text: The greedy tokens that it has given.
        samples: Seconds a step, in each round.
        why_not_replayed: Why its latest step was not replayed.
        deadline: When, on `time.monotonic`, it gives up.
        count: The steps that each sample times.
        quick: Whether its steps are so short that starting from rest would show in a sample.
    """

    model: Any
    strategy: Forced
    steps: generators.Steps
    text: list[int] = field(default_factory=list)
    samples: list[float] = field(default_factory=list)
    why_not_replayed: str | None = None
    deadline: float = math.inf
    count: int = 1
    quick: bool = False

    def sample(self) -> float:
        """Give the seconds of one step in a long run, from two short ones.

        A run from rest loses up to one step's time while host and device do not yet overlap. One of
        a single step loses the same, so the difference between the two leaves that out.
        """
        if not self.quick:
            return self.seconds(self.count)
        steps = self.count + 1
        _, shorter, longer = self._times(_LEAD_IN, 1, steps)
        # The loss is between nothing and one step, whatever a stall in the shorter run suggests.
        return min(max((longer - shorter) / self.count, longer / (steps + 1)), longer / steps)

    def seconds(self, count: int) -> float:
        """Take `count` steps from rest, and give their mean time."""
        return self._times(count)[0] / count

    def warm(self, first_steps: int, share: float) -> float:
        """Run until three windows of steps agree, and give the seconds of one step."""
        self.seconds(first_steps)
        while self.why_not_replayed == background.COMPILING:
            self.seconds(first_steps)
        deadline, seconds = time.perf_counter() + share * _WARM_SECONDS, self.seconds(1)
        windows: list[float] = []
        while len(windows) < _MOST_WINDOWS and time.perf_counter() + _WINDOW * seconds < deadline:
            windows.append(seconds := self.seconds(_WINDOW))
            if len(windows) >= 3 and max(windows[-3:]) < _STEADY * min(windows[-3:]):
                break
        return seconds

    def _times(self, *counts: int) -> list[float]:
        """Time a run of each length. Each ends when the device has finished."""
        times = []
        with running(self.model, self.strategy):
            for count in counts:
                began = time.perf_counter()
                self._advance(count)
                generators.finish()
                times.append(time.perf_counter() - began)
            is_stock = self.strategy is Strategy.STOCK
            self.why_not_replayed = "it is stock" if is_stock else why_not_replayed(self.model)
        return times

    def _advance(self, count: int) -> None:
        for tokens in islice(self.steps, count):
            self.text += tokens
            if time.monotonic() > self.deadline:
                raise AutotuneError("its time ran out")


def strategies() -> list[Strategy]:
    """List the strategies that this machine has."""
    return [each for each in Strategy if each is not Strategy.GRAPH or caches.on_cuda()]


@contextmanager
def running(model: Any, strategy: Forced) -> Iterator[None]:
    """Run the model with this strategy inside the block, and then patch MLX as it was."""
    earlier = hooks.demand.patched
    hooks.set_patched(strategy is not Strategy.STOCK)
    try:
        # Stock is forced too, since `run` and `record` keep MLX hooked by themselves.
        with forced(model, strategy) if strategy else nullcontext():
            yield
    finally:
        hooks.set_patched(earlier)


@contextmanager
def measuring(loaded: LoadedModel) -> Iterator[None]:
    """Keep the model's traces, and wire its memory as mlx-lm's commands do, while it is timed."""
    from mlx_lm.generate import wired_limit

    with failing_plainly(), wired_limit(loaded.model), keeping_captures():
        yield


@contextmanager
def warmed(
    loaded: LoadedModel,
    job: Job,
    cache: Cache,
    chosen: Sequence[Forced],
    share: float = 1.0,
    deadline: float = math.inf,
    report: Callable[[str], None] = _log.info,
) -> Iterator[dict[Forced, Run]]:
    """Start and warm a generator for each strategy. `share` shortens that and its samples."""
    # A resting generator holds MLX's default stream, so they are closed in reverse order.
    with ExitStack() as stack:
        runs = {}
        for strategy in chosen:
            steps = stack.enter_context(closing(generators.start(loaded, job, cache)))
            runs[strategy] = Run(loaded.model, strategy, steps, deadline=deadline)
        prompt, seconds = job.name == "prompt", []
        for strategy, run in runs.items():
            report(f"warming up {job}, {TITLES[strategy]}")
            seconds.append(run.warm(1 if prompt else FIRST_STEPS, share))
        report(f"timing {job}")
        for run in runs.values():
            run.count = math.ceil(share * min(_MOST_STEPS, _SAMPLE_SECONDS / max(seconds)))
            run.quick = is_quick(min(seconds)) and not prompt
        yield runs


def take_rounds(runs: Mapping[Forced, Run], rounds: int) -> None:
    """Add this many samples to each run, in a new order every round."""
    samplers = {strategy: run.sample for strategy, run in runs.items()}
    for strategy, samples in timing.interleave(samplers, rounds).items():
        runs[strategy].samples += samples


def is_quick(step_seconds: float) -> bool:
    return step_seconds < _LONG_SECONDS
