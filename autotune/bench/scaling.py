"""Cuts the two large jobs down to what this machine can hold, and can time in about a minute."""

import time
from contextlib import closing

from autotune.bench import generators
from autotune.bench.jobs import Job
from autotune.bench.loading import CACHED_TOKENS, LoadedModel
from autotune.errors import AutotuneError
from autotune.workloads.caches import Cache, bytes_per_token

_SHORTEST_PROMPT, _GROWTH = 8, 4
_PROMPT_SECONDS = 4.0
# Where a token takes this long, attention over a full context would take seconds.
_SLOW_STEP_SECONDS, _SLOW_CONTEXT = 0.25, 2048
# The tokens that a job may add to its context.
_GENERATED = 512


def fit(loaded: LoadedModel, job: Job, cache: Cache, strategies: int) -> Job:
    """The job at the largest size that suits this machine, unless the user gave one."""
    longest = loaded.longest_context
    if job.size is not None:
        if longest and job.size + _GENERATED * (job.name == "long") > longest:
            raise AutotuneError(f"{job} does not fit the model's {longest:,} positions")
        return job
    most = min(job.full_size, longest or job.full_size)
    if job.name == "prompt":
        size = min(_SHORTEST_PROMPT, most)
        while size < most and _within(
            loaded, Job("prompt", size), cache, _PROMPT_SECONDS / _GROWTH
        ):
            size = min(size * _GROWTH, most)
        return Job("prompt", size)
    if job.name == "long":
        size = min(most, longest - _GENERATED) if longest else most
        if not _within(loaded, Job("decode"), cache, _SLOW_STEP_SECONDS):
            size = min(size, _SLOW_CONTEXT)
        # Each strategy has its own copy, beside the original and the one that is growing.
        while (
            size > CACHED_TOKENS
            and size * bytes_per_token(cache) * (strategies + 2) > loaded.spare_bytes
        ):
            size //= 2
        return Job("long", max(size, CACHED_TOKENS))
    return job


def _within(loaded: LoadedModel, job: Job, cache: Cache, seconds: float) -> bool:
    """Whether a stock step is this quick. It has two tries, since the first may compile kernels."""
    with closing(generators.start(loaded, job, cache)) as steps:
        for _ in range(2):
            began = time.perf_counter()
            next(steps)
            generators.finish()
            if time.perf_counter() - began <= seconds:
                return True
    return False
