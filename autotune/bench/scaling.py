"""Cuts prompts and contexts down to what this machine can hold, and can time in about a minute."""

import time
from contextlib import closing
from dataclasses import replace
from typing import Any

from autotune import backends
from autotune.bench import generators, loading
from autotune.bench.jobs import Job
from autotune.bench.loading import LoadedModel
from autotune.errors import AutotuneError
from autotune.lm.verdicts import SHORT_CONTEXT
from autotune.workloads import caches
from autotune.workloads.caches import Cache

# The tokens that a job may add to its context while it is timed.
GENERATED = 512
# Where a token takes this long, attention over a full context would take seconds.
_SLOW_STEP_SECONDS, SLOW_CONTEXT = 0.25, 2048
_SHORTEST_PROMPT, _GROWTH = 8, 4
_PROMPT_SECONDS = 4.0


def fit(loaded: LoadedModel, job: Job, cache: Cache, strategies: int) -> Job:
    """Give the job at the largest size that suits. Only memory cuts a size that the user gave."""
    # Positions that are learned, as GPT-2's are, end where their table does.
    positions = getattr(getattr(loaded.model, "args", None), "n_positions", None)
    room = positions - GENERATED * (job.name == "long") if positions else job.full_size
    if job.size and job.size > room:
        raise AutotuneError(f"{job} does not fit the model's {positions:,} positions")
    most = min(job.full_size, room)
    if job.name == "long":
        if not (job.size or _within(loaded, Job("decode"), cache, _SLOW_STEP_SECONDS)):
            most = min(most, SLOW_CONTEXT)
        size = context_that_fits(loaded.model, replace(job, size=max(most, 1)), cache, strategies)
        return replace(job, size=size)
    if job.name == "prompt" and not job.size:
        job = replace(job, size=min(_SHORTEST_PROMPT, most))
        while job.m < most and _within(loaded, job, cache, _PROMPT_SECONDS / _GROWTH):
            job = replace(job, size=min(job.m * _GROWTH, most))
    return job


def context_that_fits(model: Any, job: Job, cache: Cache, strategies: int) -> int:
    """Halve the job's context until each strategy can have its own cache, with one to spare."""
    memory = backends.current().limits.memory_bytes
    spare = memory - min(loading.weight_bytes(model), memory * loading.WEIGHTS_SHARE)
    context, copies = job.context, (strategies + 1) * job.shape[0]
    while context > SHORT_CONTEXT and copies * caches.bytes_at(cache, context, job.kv_bits) > spare:
        context //= 2
    return max(context, SHORT_CONTEXT)


def _within(loaded: LoadedModel, job: Job, cache: Cache, seconds: float) -> bool:
    """Say whether a stock step is this quick. It has two tries, as the first may compile."""
    with closing(generators.start(loaded, job, cache)) as steps:
        for _ in range(2):
            began = time.perf_counter()
            next(steps)
            generators.finish()
            if time.perf_counter() - began <= seconds:
                return True
    return False
