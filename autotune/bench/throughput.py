"""Tokens a second of a whole model, in each way, through mlx-lm's generators.

A generator builds the next step while the device runs this one, so the slower of host and device
sets its pace. A step that is timed alone costs their sum, which flatters a faster kernel.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, takewhile
from statistics import fmean, median
from typing import Any

import mlx.core as mx
import numpy as np

from autotune.bench import generators, scaling, ways
from autotune.bench.jobs import Job
from autotune.bench.subject import (
    CACHED_TOKENS,
    Cache,
    Subject,
    failing_plainly,
    filled_cache,
    lengthened,
)
from autotune.measure import statistics, timing
from autotune.patching import hooks, recording

Record = dict[str, Any]

_ROUNDS = 9
_SAMPLE_SECONDS, _MOST_STEPS = 0.12, 32
# A GPU's clocks, and MLX's caches of buffers and graphs, take some tens of steps to settle.
_WINDOW, _STEADY, _WARM_SECONDS, _MOST_WINDOWS = 6, 1.04, 0.5, 8
# Steps this long are not bound by the host, and need neither warming nor many rounds.
_LONG_SECONDS = 0.05
# After a pause, the host is not yet ahead of the device for this many steps.
_LEAD_IN = 2
_COMPARED_TOKENS = 64


@dataclass(slots=True)
class _Runner:
    """One way's generator, which rests while the others run, and the text that it has given."""

    model: Any
    way: str
    steps: generators.Steps
    text: list[int] = field(default_factory=list)

    def seconds(self, count: int, lead_in: int = 0) -> float:
        """The mean time of a step, over `count` of them."""
        with ways.running(self.model, self.way):
            self._advance(lead_in)
            began = time.perf_counter()
            self._advance(count)
            # The step that is now under way stands for the one that was when the clock started.
            if not lead_in:
                generators.finish()
            taken = time.perf_counter() - began
            generators.finish()
        return taken / count

    def warm(self) -> float:
        """Run until three windows of steps agree, and give the seconds of one step."""
        self.seconds(1)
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


def run(
    subject: Subject,
    jobs: Sequence[Job],
    chosen: Sequence[str],
    progress: Callable[[str, float], None],
    note: Callable[[str], None],
) -> Iterator[Record]:
    """A record for each job and each of the chosen ways, of which "stock" must be one."""
    from mlx_lm.generate import wired_limit

    with failing_plainly(), wired_limit(subject.model):
        progress(f"filling the cache with {CACHED_TOKENS} tokens", 0)
        with ways.running(subject.model, "tuned"):
            cache = filled_cache(subject)
        for index, job in enumerate(jobs):
            progress(f"timing {job.name}", index / len(jobs))
            if reason := generators.refusal(job, cache):
                note(f"{job.name} is left out: {reason}")
                continue
            fitted = scaling.fit(subject, job, cache, len(chosen))
            if fitted.full_size < job.full_size:
                note(f"{job} is cut to {fitted.full_size:,}, to suit this machine and model")
            context = lengthened(cache, fitted.full_size) if job.name == "long" else cache
            yield from _race(subject, fitted, context, chosen)
            mx.clear_cache()


def _race(subject: Subject, job: Job, cache: Cache, chosen: Sequence[str]) -> Iterator[Record]:
    # A resting generator holds MLX's default stream, so they are closed in reverse order.
    with ExitStack() as stack:
        runners = {}
        for way in chosen:
            steps = stack.enter_context(closing(generators.start(subject, job, cache)))
            runners[way] = _Runner(subject.model, way, steps)
        slowest = max(runner.warm() for runner in runners.values())
        quick = slowest < _LONG_SECONDS
        count = min(_MOST_STEPS, math.ceil(_SAMPLE_SECONDS / slowest))
        lead_in = _LEAD_IN if quick and job.name != "prompt" else 0
        samplers = {way: partial(r.seconds, count, lead_in) for way, r in runners.items()}
        samples = timing.interleave(samplers, _ROUNDS if quick else statistics.LEAST_ROUNDS)
    probes = {way: _probe(subject, job, cache, way, quick) for way in chosen}
    compared = min(_COMPARED_TOKENS, *(len(runner.text) for runner in runners.values()))
    compared = 1 if job.name == "prompt" else compared
    cached = {"prompt": 0, "long": max(job.full_size, CACHED_TOKENS)}.get(job.name, CACHED_TOKENS)
    for way in chosen:
        gain, (logits, probed) = statistics.ratio(samples["stock"], samples[way]), probes[way]
        pairs = zip(runners["stock"].text[:compared], runners[way].text[:compared], strict=True)
        same = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        yield {
            "job": job.name,
            "m": job.m,
            "cached_tokens": cached,
            "way": way,
            "tokens_per_second": job.m / median(samples[way]),
            "mean_tokens_per_second": job.m / fmean(samples[way]),
            "step_ms": median(samples[way]) * 1e3,
            "speedup": gain.middle,
            "low": gain.low,
            "high": gain.high,
            "same_text": same == compared,
            "same_tokens": same,
            "compared_tokens": compared,
            **probed,
            **_difference(probes["stock"][0], logits),
        }


def _probe(
    subject: Subject, job: Job, cache: Cache, way: str, quick: bool
) -> tuple[mx.array, Record]:
    """What a generator does not show: a step's logits, its calls, and the time of its graph."""
    step = partial(generators.lone_step, subject, job, cache)
    with ways.running(subject.model, way):
        taken = [step() for _ in range(3 if quick else 1)]
        read = recording.meter()
        if way != "stock":
            with hooks.counting():
                step()
    tuned, fallback = recording.totals(read())
    graph_ms = median(step.graph_seconds for step in taken) * 1e3
    return taken[-1].logits, {"graph_ms": graph_ms, "tuned": tuned, "fallback": fallback}


def _difference(stock: mx.array, other: mx.array) -> Record:
    """The relative error in norm, the largest difference, and the rows whose top token agrees."""
    wanted, found = (np.array(logits.astype(mx.float32), np.float64) for logits in (stock, other))
    with np.errstate(all="ignore"):
        error = float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))
        largest = float(np.abs(found - wanted).max())
    return {
        "logit_error": error if math.isfinite(error) else None,
        "logit_largest": largest if math.isfinite(largest) else None,
        "same_top": int((wanted.argmax(-1) == found.argmax(-1)).sum()),
    }
