"""Measures a whole model's tokens a second under each strategy, for `bench --model`."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from statistics import fmean, median
from typing import Any

import mlx.core as mx
import numpy as np

from autotune.bench import generators, sampling, scaling
from autotune.bench.jobs import Job
from autotune.bench.loading import LoadedModel, filled_cache
from autotune.bench.sampling import Forced
from autotune.dispatch import dispatcher
from autotune.dispatch.state import Tally
from autotune.errors import AutotuneError
from autotune.lm.problems import problems
from autotune.lm.verdicts import SHORT_CONTEXT
from autotune.measure import statistics
from autotune.patching import hooks, recording
from autotune.results import Strategy
from autotune.workloads import caches
from autotune.workloads.caches import Cache

Record = dict[str, Any]

# Each strategy as the JSON field `way` spells it.
JSON_NAMES: dict[Forced, str] = {
    Strategy.STOCK: "stock",
    None: "tuned",
    Strategy.TUNED: "calls",
    Strategy.REPLAY: "fused",
    Strategy.GRAPH: "graph",
}

_COMPARED_TOKENS = 64
_ROUNDS, _PROBES = 9, 3


def run(
    loaded: LoadedModel,
    jobs: Sequence[Job],
    chosen: Sequence[Forced],
    progress: Callable[[str, float], None],
    note: Callable[[str], None],
) -> Iterator[Record]:
    """Yield a record for each job and each chosen strategy, of which stock must be one."""
    kv_bits = next((job.kv_bits for job in jobs), None)
    if kv_bits and (reason := caches.why_unquantizable(loaded.model, kv_bits)):
        raise AutotuneError(reason)
    with sampling.measuring(loaded):
        progress(f"filling the cache with {SHORT_CONTEXT} tokens", 0)
        # Text is worth comparing after a real prompt, and only with real weights.
        with sampling.running(loaded.model, None if loaded.real else Strategy.STOCK):
            cache = filled_cache(loaded, prompt=loaded.real)
        if kv_bits and (reason := caches.why_partly_quantized(cache)):
            note(reason)
        for index, job in enumerate(jobs):
            progress(f"timing {job.name}", index / len(jobs))
            if reason := generators.why_unsupported(loaded.model, job, cache):
                note(f"{job.name} is left out: {reason}")
                continue
            fitted = scaling.fit(loaded, job, cache, len(chosen))
            if fitted.full_size < job.full_size:
                note(f"{job} is cut to {fitted.full_size:,}, to suit this machine and model")
            with sampling.warmed(loaded, fitted, cache, chosen) as runs:
                sampling.take_rounds(runs, statistics.LEAST_ROUNDS)
                if sampling.is_quick(max(median(run.samples) for run in runs.values())):
                    sampling.take_rounds(runs, _ROUNDS - statistics.LEAST_ROUNDS)
            missed = (s for s in chosen if s and s.replays and runs[s].why_not_replayed)
            if (first := next(missed, None)) and job.name != "prompt":
                how = "run as a CUDA graph" if first is Strategy.GRAPH else "replayed"
                note(f"{fitted} was not {how}: {runs[first].why_not_replayed}")
            logging.getLogger(__name__).info("comparing the logits, and counting the calls")
            yield from _records(loaded, fitted, cache, runs)
            mx.clear_cache()


def _records(
    loaded: LoadedModel, job: Job, cache: Cache, runs: dict[Forced, sampling.Run]
) -> Iterator[Record]:
    samples = {strategy: run.samples for strategy, run in runs.items()}
    chosen, quick = list(runs), sampling.is_quick(median(samples[Strategy.STOCK]))
    probes = {strategy: _probe(loaded, job, cache, run, quick) for strategy, run in runs.items()}
    compared = min(_COMPARED_TOKENS, *(len(run.text) for run in runs.values()))
    compared = 1 if job.name == "prompt" else compared
    for strategy in chosen:
        gain = statistics.ratio(samples[Strategy.STOCK], samples[strategy])
        logits, probed = probes[strategy]
        pairs = zip(
            runs[Strategy.STOCK].text[:compared], runs[strategy].text[:compared], strict=True
        )
        same = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        yield {
            "job": job.name,
            "m": job.m,
            "cached_tokens": job.context,
            "way": JSON_NAMES[strategy],
            "tokens_per_second": job.m / median(samples[strategy]),
            "mean_tokens_per_second": job.m / fmean(samples[strategy]),
            "step_ms": median(samples[strategy]) * 1e3,
            "speedup": gain.middle,
            "low": gain.low,
            "high": gain.high,
            "same_text": same == compared,
            "same_tokens": same,
            "compared_tokens": compared,
            **probed,
            **_difference(probes[Strategy.STOCK][0], logits),
        }


def _probe(
    loaded: LoadedModel, job: Job, cache: Cache, run: sampling.Run, quick: bool
) -> tuple[mx.array, Record]:
    """Find what a generator hides: a step's logits, its calls, and the time of its graph."""
    step = partial(generators.lone_step, loaded, job, cache)
    strategy = run.strategy
    with sampling.running(loaded.model, strategy):
        taken = [step() for _ in range(_PROBES if quick else 1)]
        # The first steps of a size are the model's own, and a replay is compared with a replay.
        while run.why_not_replayed is None and not taken[-1].replayed and len(taken) < 2 * _PROBES:
            taken.append(step())
        tuned, fallback = (0, 0) if strategy is Strategy.STOCK else _calls(loaded, job, cache)
    if strategy is not Strategy.STOCK and not tuned + fallback:
        # The step was left to stock MLX, where nothing is counted.
        with sampling.running(loaded.model, Strategy.TUNED):
            fallback = sum(_calls(loaded, job, cache))
    graph_ms = median(step.graph_seconds for step in taken) * 1e3
    counts = {"replayed": taken[-1].replayed, "tuned": tuned, "fallback": fallback}
    return taken[-1].logits, {"graph_ms": graph_ms, **counts}


def _calls(loaded: LoadedModel, job: Job, cache: Cache) -> tuple[int, int]:
    """Count one step's tuned and untuned calls."""
    read = dispatcher.meter()
    with hooks.counting(recording=False):
        replayed = generators.lone_step(loaded, job, cache).replayed
    if job.name == "prompt" or not replayed:
        return recording.totals(read())
    # A replay makes its calls only while it is traced.
    calls = problems(loaded.model, *generators.first_inputs(loaded, job, cache))
    table = dispatcher.current_table()
    tallies: recording.Counts = {
        problem: Tally(count, 0) if table.choose(problem).tuned else Tally(0, count)
        for problem, count in calls.items()
        # With no winner, a residual is added after a plain product, which is counted itself.
        if table.choose(problem).tuned or not problem.to_record().get("residual")
    }
    return recording.totals(tallies)


def _difference(stock: mx.array, other: mx.array) -> Record:
    """Compare logits by their error in norm, their largest difference and their top tokens."""
    wanted, found = (np.array(logits.astype(mx.float32), np.float64) for logits in (stock, other))
    with np.errstate(all="ignore"):
        error = float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))
        largest = float(np.abs(found - wanted).max())
    return {
        "logit_error": error if math.isfinite(error) else None,
        "logit_largest": largest if math.isfinite(largest) else None,
        "same_top": int((wanted.argmax(-1) == found.argmax(-1)).sum()),
    }
