"""Races MLX's limits on a command buffer: how much work it gathers before it submits any.

Larger buffers cost fewer submissions, but start the GPU later and hold temporary arrays longer.
MLX reads the limits once in a process, so each value runs in its own, and they take turns.
"""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from autotune import backends
from autotune.backends.backend import Backend
from autotune.bench import loading
from autotune.bench.jobs import FULL_SIZES, Job
from autotune.bench.plan import ModelPlan
from autotune.bench.racer import Racer, RacerProcess
from autotune.lm.verdicts import SHORT_CONTEXT
from autotune.measure import statistics, timing
from autotune.results import LIMITS, Verdict

Limits = tuple[tuple[str, int], ...]

BACKENDS = ("metal", "cuda")
# MLX's own are 20 to 100 launches, and 25 to 1,000 million array elements, by the chip.
CANDIDATES: tuple[Limits, ...] = tuple(
    tuple(zip(LIMITS, values, strict=True)) for values in ((200, 1000), (1000, 8000))
)
# What a verdict holds once MLX's own limits have won, so that they are not raced again.
MLX_OWN: Limits = tuple((name, 0) for name in LIMITS)
LEAST_SECONDS, _MOST_SECONDS = 10.0, 60.0

# Two processes can differ by a few percent with the same limits, which no interleaving undoes.
_MARGIN = 1.05
_DECODE_ROUNDS, _CHECK_ROUNDS = 12, 3
_PROMPT = Job("prompt", 512)
# Of the memory that the model's weights leave.
_MEMORY_SHARE = 0.25


class Result(NamedTuple):
    """The limits to store, what users should know of them, and each candidate's decoding speed."""

    limits: Limits
    remark: str | None
    gains: dict[Limits, statistics.Interval]


def unraced(plan: ModelPlan, stored: Iterable[Verdict]) -> Verdict | None:
    """Find the model's verdict on decoding, if `run` could use limits and it has none yet."""
    backend, verdict = backends.current(), plan.verdicts(stored).get(Job("decode"))
    on_gpu = backend.name in BACKENDS and not backend.simulated
    fits = plan.weight_bytes <= backend.limits.memory_bytes * loading.WEIGHTS_SHARE
    possible = on_gpu and fits and plan.as_named
    users_own = any(name in os.environ for name in LIMITS)
    return verdict if possible and verdict and not (verdict.limits or users_own) else None


def race(backend: Backend, plan: ModelPlan, database: Path, deadline: float) -> Result:
    """Find the limits that decode fastest, and keep them if they harm nothing else."""
    deadline = min(deadline, time.monotonic() + _MOST_SECONDS)
    memory = backend.limits.memory_bytes
    # Each process has its own weights. Where two copies do not fit, both are shortened alike.
    room = memory * loading.WEIGHTS_SHARE
    together = len(CANDIDATES) if plan.weight_bytes * (len(CANDIDATES) + 1) <= room else 1
    room /= together + 1
    gains: dict[Limits, statistics.Interval] = {}
    best = Result(MLX_OWN, None, gains)
    with ExitStack() as stack:
        # The pool ends last, since only stopping a child frees a thread that waits for it.
        pool = stack.enter_context(ThreadPoolExecutor())
        racers = {MLX_OWN: RacerProcess()} | {
            limits: RacerProcess(dict(limits)) for limits in CANDIDATES
        }
        for racer in racers.values():
            stack.callback(racer.stop)
            racer.start()

        def on_each(
            group: Iterable[Limits], method: Callable[..., object], *values: object
        ) -> None:
            list(pool.map(lambda limits: racers[limits].call(deadline, method, *values), group))

        def timed(group: list[Limits], job: Job, rounds: int) -> _Samples:
            on_each(group, Racer.begin, job)
            return _take({limits: racers[limits] for limits in group}, rounds, deadline)

        setting = plan.model, room, database, backend
        for first in range(0, len(CANDIDATES), together):
            rivals = list(CANDIDATES[first : first + together])
            on_each(rivals if first else [MLX_OWN, *rivals], Racer.load, *setting)
            seconds = timed([MLX_OWN, *rivals], Job("decode"), _DECODE_ROUNDS).seconds
            gains |= {each: statistics.ratio(seconds[MLX_OWN], seconds[each]) for each in rivals}
            for rival in sorted(rivals, key=lambda each: -gains[each].middle):
                gain, to_beat = gains[rival], gains.get(best.limits)
                if gain.low > _MARGIN and (not to_beat or gain.middle > to_beat.middle):
                    check = partial(timed, [MLX_OWN, rival], rounds=_CHECK_ROUNDS)
                    harm = _harm(plan, rival, check, room, memory)
                    found = f"larger command buffers decode {gain.middle:.2f}x as fast"
                    if not harm:
                        best = Result(rival, f"{found}, and `run` will set them", gains)
                    elif not to_beat:
                        best = Result(MLX_OWN, f"{found}, but are not used: {harm}", gains)
                racers[rival].stop()
    return best


class _Samples(NamedTuple):
    seconds: dict[Limits, list[float]]
    peak_bytes: dict[Limits, int]


def _take(racers: Mapping[Limits, RacerProcess], rounds: int, deadline: float) -> _Samples:
    peaks = dict.fromkeys(racers, 0)

    def sample(limits: Limits) -> float:
        seconds, peak = racers[limits].call(deadline, Racer.sample)
        peaks[limits] = max(peaks[limits], peak)
        return seconds

    return _Samples(
        timing.interleave({each: partial(sample, each) for each in racers}, rounds), peaks
    )


def _harm(
    plan: ModelPlan, rival: Limits, timed: Callable[[Job], _Samples], room: float, memory: int
) -> str | None:
    """Say what else the limits make worse, since they hold for every step of a process."""
    others = [job for job in plan.jobs if job.m > 1 and job.context == SHORT_CONTEXT]
    for job in (*(job for job in others if not job.kv_bits), _PROMPT):
        seconds, peaks = timed(job)
        if median(seconds[rival]) > _MARGIN * median(seconds[MLX_OWN]):
            return f"they slow down the job `{job}`"
        # A program has all the layers, and mlx-lm reads a prompt in longer pieces than this one.
        scale = max(1, plan.weight_bytes / room) * (
            FULL_SIZES["prompt"] / job.m if job is _PROMPT else 1
        )
        extra = (peaks[rival] - peaks[MLX_OWN]) * scale
        if extra > _MEMORY_SHARE * (memory - plan.weight_bytes):
            return f"they could take {extra / 1e9:.1f} GB more memory"
    return None
