"""The race within `tune --model`: which strategy gives this model the most tokens a second."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from statistics import median
from typing import Any

from autotune import backends
from autotune.bench import generators, sampling
from autotune.bench.jobs import Job
from autotune.bench.loading import LoadedModel, filled_cache
from autotune.errors import AutotuneError
from autotune.lm import verdicts
from autotune.measure import statistics
from autotune.results import Strategy, Verdict
from autotune.workloads.caches import Cache

# What one model's race may take on a GPU, loading included.
SECONDS = 25.0
_MOST_TOKENS = 16
# However quick its steps are, a job warms up and samples for this long.
_LEAST_SECONDS = 2.0
# A job that is under strategy at the deadline may go on for this long.
_GRACE_SECONDS = 2.5
_LARGE_GAIN = 1.25


def jobs(ms: Sequence[int] | None) -> list[Job]:
    """One step of each kind that was tuned. Other sizes follow the nearest verdict."""
    few = [m for m in ms or (1, 4) if m <= _MOST_TOKENS]
    size = min((m for m in few if m > 1), key=lambda m: abs(m - 4), default=None)
    several = [Job("verify", size), Job("batch", size)] if size else []
    return [Job("decode")] * (1 in few) + several


def least_seconds(job: Job, token_seconds: float) -> float:
    """From the time of a one-token step. On a slow machine, each further token costs as much."""
    slow = not sampling.is_quick(token_seconds)
    steps = sampling.FEWEST_STEPS * len(Strategy)
    return max(_LEAST_SECONDS, steps * token_seconds * (job.m if slow else 1))


def run(
    loaded: LoadedModel,
    name: str,
    chosen: Sequence[Job],
    deadlines: tuple[float, float],
    say: Callable[[str], None],
    note: Callable[[str], None],
) -> Iterator[Verdict | Job]:
    """Each job's verdict, or the job itself if it was not begun for want of time.

    The first job is always begun. Of the `time.monotonic` deadlines, the first stops any job that
    is under strategy, and the second is when a later job must be expected to end.
    """
    token_seconds, refusals = 0.0, set()
    with sampling.measuring(loaded):
        cache = filled_cache(loaded)
        for index, job in enumerate(chosen):
            if generators.refusal(loaded, job, cache):
                continue
            if index and time.monotonic() + least_seconds(job, token_seconds) > deadlines[1]:
                yield job
                continue
            say(f"racing {name}, {job}")
            runs = _sampled(loaded, job, cache, deadlines[0])
            token_seconds = token_seconds or median(runs[Strategy.STOCK].samples) / job.m
            if (reason := runs[Strategy.REPLAY].refusal) and reason not in refusals:
                refusals.add(reason)
                note(f"{name} is not replayed: {reason}")
            samples = {
                strategy: runs[strategy].samples
                for strategy in Strategy
                if strategy is not Strategy.REPLAY or not reason
            }
            batch, tokens = (job.m, 1) if job.name == "batch" else (1, job.m)
            yield decide(loaded.model, name, batch, tokens, samples)


def decide(
    model: Any, name: str, batch: int, tokens: int, samples: Mapping[Strategy, Sequence[float]]
) -> Verdict:
    """Choose the fastest strategy that beat stock beyond noise, from interleaved step times."""
    gains = {
        strategy: statistics.ratio(samples[Strategy.STOCK], times)
        for strategy, times in samples.items()
    }
    proved = [strategy for strategy, gain in gains.items() if gain.low > 1]
    strategy = max(proved, key=lambda strategy: gains[strategy].middle, default=Strategy.STOCK)
    rates = tuple((strategy, batch * tokens / median(times)) for strategy, times in samples.items())
    backend = backends.current()
    step = verdicts.fingerprint(model), name, batch, tokens
    return Verdict(backend.device, backend.environment, *step, strategy, rates)


def _sampled(
    loaded: LoadedModel, job: Job, cache: Cache, deadline: float
) -> dict[sampling.Forced, sampling.Run]:
    """With twice the rounds, if there is time and a few stalls have left a large gain unproved."""
    sample = partial(sampling.sample, loaded, job, cache, list(Strategy))
    began = time.monotonic()
    runs = sample(deadline + _GRACE_SECONDS)
    gains = [statistics.ratio(runs[Strategy.STOCK].samples, run.samples) for run in runs.values()]
    best = max(gains, key=lambda gain: gain.middle)
    if best.low <= 1 and best.middle > _LARGE_GAIN and 2 * time.monotonic() - began < deadline:
        # If the budget ends meanwhile, the first rounds still decide.
        with suppress(AutotuneError):
            for strategy, run in sample(deadline).items():
                runs[strategy].samples += run.samples
    return runs
