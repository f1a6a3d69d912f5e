"""Times one job in several ways, interleaved.

A generator builds the next step while the device runs this one, so the slower of host and device
sets its pace. A step that is timed alone costs their sum, which flatters a faster kernel.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from autotune.bench import generators, strategies
from autotune.bench.jobs import Job
from autotune.bench.subject import Subject, failing_plainly
from autotune.errors import AutotuneError
from autotune.lm.model_hook import keeping_traces, refusal
from autotune.measure import statistics, timing
from autotune.workloads.caches import Cache

_ROUNDS = 9
_SAMPLE_SECONDS, _MOST_STEPS = 0.1, 32
# A GPU's clocks, and MLX's caches of buffers and graphs, take some tens of steps to settle.
_WINDOW, _STEADY, _WARM_SECONDS, _MOST_WINDOWS = 6, 1.04, 0.5, 8
# The first step compiles kernels, and the second is traced for replay.
_FIRST_STEPS = 2
# Steps this long are not bound by the host, and need neither a lead-in nor many rounds.
_LONG_SECONDS = 0.05
# After a pause, the host is not yet ahead of the device for this many steps.
_LEAD_IN = 2
# Each way takes at least this many steps.
FEWEST_STEPS = _FIRST_STEPS + 1 + statistics.LEAST_ROUNDS


@dataclass(slots=True)
class Run:
    """One way's generator, which rests while the others run.

    Attributes:
        text: The greedy tokens that it has given.
        samples: Seconds a step, in each round.
        refusal: Why its latest step was not replayed.
        deadline: When, on `time.monotonic`, it gives up.
    """

    model: Any
    way: str
    steps: generators.Steps
    text: list[int] = field(default_factory=list)
    samples: list[float] = field(default_factory=list)
    refusal: str | None = None
    deadline: float = math.inf

    def seconds(self, count: int, lead_in: int = 0) -> float:
        """The mean time of a step, over `count` of them."""
        with strategies.running(self.model, self.way):
            self._advance(lead_in)
            began = time.perf_counter()
            self._advance(count)
            # After a lead-in, the step now under way stands for the one that was at the start.
            if not lead_in:
                generators.finish()
            taken = time.perf_counter() - began
            generators.finish()
            self.refusal = refusal(self.model) if self.way != "stock" else "it is stock"
        return taken / count

    def warm(self, first_steps: int) -> float:
        """Run until three windows of steps agree, and give the seconds of one step."""
        self.seconds(first_steps)
        deadline, seconds = time.perf_counter() + _WARM_SECONDS, self.seconds(1)
        windows: list[float] = []
        while len(windows) < _MOST_WINDOWS and time.perf_counter() + _WINDOW * seconds < deadline:
            windows.append(seconds := self.seconds(_WINDOW))
            if len(windows) >= 3 and max(windows[-3:]) < _STEADY * min(windows[-3:]):
                break
        return seconds

    def _advance(self, count: int) -> None:
        for tokens in islice(self.steps, count):
            self.text += tokens
            if time.monotonic() > self.deadline:
                raise AutotuneError("the budget ran out during its steps; run this again")


@contextmanager
def measuring(subject: Subject) -> Iterator[None]:
    """Around all the samples of a model. Its memory is wired, as mlx-lm's commands wire it."""
    from mlx_lm.generate import wired_limit

    with failing_plainly(), wired_limit(subject.model), keeping_traces():
        yield


def sample(
    subject: Subject, job: Job, cache: Cache, chosen: Sequence[str], deadline: float = math.inf
) -> dict[str, Run]:
    # A resting generator holds MLX's default stream, so they are closed in reverse order.
    with ExitStack() as stack:
        runs = {}
        for way in chosen:
            steps = stack.enter_context(closing(generators.start(subject, job, cache)))
            runs[way] = Run(subject.model, way, steps, deadline=deadline)
        prompt = job.name == "prompt"
        slowest = max(run.warm(1 if prompt else _FIRST_STEPS) for run in runs.values())
        count = min(_MOST_STEPS, math.ceil(_SAMPLE_SECONDS / slowest))
        lead_in = _LEAD_IN if is_quick(slowest) and not prompt else 0
        samplers = {way: partial(run.seconds, count, lead_in) for way, run in runs.items()}
        rounds = _ROUNDS if is_quick(slowest) else statistics.LEAST_ROUNDS
        for way, samples in timing.interleave(samplers, rounds).items():
            runs[way].samples = samples
    return runs


def is_quick(step_seconds: float) -> bool:
    return step_seconds < _LONG_SECONDS
