"""The race within `tune --model`: which way gives this model the most tokens a second."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from statistics import median

from autotune.bench import generators, sampling, strategies
from autotune.bench.jobs import Job
from autotune.bench.subject import Subject, filled_cache
from autotune.errors import AutotuneError
from autotune.lm import verdicts
from autotune.measure import statistics
from autotune.results import Verdict
from autotune.workloads.caches import Cache

# What one model's race may take on a GPU, loading included.
SECONDS = 25.0
_MOST_TOKENS = 16
# However quick its steps are, a job warms up and samples for this long.
_LEAST_SECONDS = 2.0
# A job that is under way at the deadline may go on for this long.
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
    steps = sampling.FEWEST_STEPS * len(strategies.RACED)
    return max(_LEAST_SECONDS, steps * token_seconds * (job.m if slow else 1))


def run(
    subject: Subject,
    name: str,
    chosen: Sequence[Job],
    deadlines: tuple[float, float],
    say: Callable[[str], None],
    note: Callable[[str], None],
) -> Iterator[Verdict | Job]:
    """Each job's verdict, or the job itself if it was not begun for want of time.

    The first job is always begun. Of the `time.monotonic` deadlines, the first stops any job that
    is under way, and the second is when a later job must be expected to end.
    """
    token_seconds, refusals = 0.0, set()
    with sampling.measuring(subject):
        cache = filled_cache(subject)
        for index, job in enumerate(chosen):
            if generators.refusal(subject, job, cache):
                continue
            if index and time.monotonic() + least_seconds(job, token_seconds) > deadlines[1]:
                yield job
                continue
            say(f"racing {name}, {job}")
            runs = _sampled(subject, job, cache, deadlines[0])
            token_seconds = token_seconds or median(runs["stock"].samples) / job.m
            if (reason := runs["fused"].refusal) and reason not in refusals:
                refusals.add(reason)
                note(f"{name} is not replayed: {reason}")
            samples = {
                strategies.RACED[way]: r.samples
                for way, r in runs.items()
                if way != "fused" or not reason
            }
            batch, tokens = (job.m, 1) if job.name == "batch" else (1, job.m)
            yield verdicts.decide(subject.model, name, batch, tokens, samples)


def _sampled(subject: Subject, job: Job, cache: Cache, deadline: float) -> dict[str, sampling.Run]:
    """With twice the rounds, if there is time and a few stalls have left a large gain unproved."""
    sample = partial(sampling.sample, subject, job, cache, list(strategies.RACED))
    began = time.monotonic()
    runs = sample(deadline + _GRACE_SECONDS)
    gains = [statistics.ratio(runs["stock"].samples, run.samples) for run in runs.values()]
    best = max(gains, key=lambda gain: gain.middle)
    if best.low <= 1 and best.middle > _LARGE_GAIN and 2 * time.monotonic() - began < deadline:
        # If the budget ends meanwhile, the first rounds still decide.
        with suppress(AutotuneError):
            for way, run in sample(deadline).items():
                runs[way].samples += run.samples
    return runs
