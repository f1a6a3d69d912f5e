"""Times a model's whole forward step, uncompiled as mlx-lm runs it: stock, tuned and fused."""

import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from autotune import backends
from autotune.errors import AutotuneError
from autotune.measure import statistics, timing
from autotune.ops.formats import Quantization
from autotune.patching import hooks, recording
from autotune.workloads import models

CACHED_TOKENS = 64
_ROUNDS = 11
# A sample is the median of the steps that fit in this time, after one that is thrown away.
_SAMPLE_SECONDS, _MOST_STEPS = 0.04, 5
# A GPU's clocks, and MLX's caches of buffers and graphs, take some tens of steps to settle.
_WINDOW, _STEADY, _WARM_SECONDS = 6, 1.04, 1.0
# Steps this long are not bound by the host, and need neither warming nor many rounds.
_LONG_SECONDS = 0.15


class Step(NamedTuple):
    """One step's seconds, those of them spent building its graph, and its result."""

    seconds: float
    graph_seconds: float
    logits: mx.array


def load(name: str, dtype: str | None, packing: Quantization | None) -> tuple[Any, bool]:
    """The model on the device, and whether its weights are its own."""
    mx.random.seed(0)
    model, real = models.build(name, dtype, packing)
    weights = [weight for _, weight in tree_flatten(model.parameters())]
    needed, room = sum(w.nbytes for w in weights), backends.current().limits.memory_bytes
    if needed > room:
        raise AutotuneError(f"{name} needs {needed / 1e9:.1f} GB, and there are {room / 1e9:.1f}")
    # One at a time, since each may pass through float32 on its way to four bits.
    for weight in weights:
        mx.eval(weight)
    mx.clear_cache()
    return model, real


def run(
    model: Any, ms: Sequence[int], fuse: bool, progress: Callable[[str, float], None]
) -> Iterator[dict[str, Any]]:
    """A record for each M and each way of running the model."""
    ways = ["stock", "tuned", "fused"] if fuse else ["stock", "tuned"]
    try:
        progress(f"filling the cache with {CACHED_TOKENS} tokens", 0)
        hooks.patch()
        cache, vocabulary = filled_cache(model)
        for index, m in enumerate(ms):
            progress(f"timing M={m}", index / len(ms))
            tokens = mx.random.randint(0, vocabulary, (1, m))
            mx.eval(tokens)
            for record in _race(model, ways, partial(_step, model, cache, tokens)):
                yield {"m": m, **record}
    except (RuntimeError, ValueError, MemoryError) as error:
        raise AutotuneError(f"the model's step failed ({models.describe(error)})") from None
    finally:
        hooks.unpatch()


def filled_cache(model: Any) -> tuple[list[Any], int]:
    from mlx_lm.models.cache import make_prompt_cache

    cache = make_prompt_cache(model)
    vocabulary = model(mx.arange(CACHED_TOKENS)[None] % 16, cache=cache).shape[-1]
    mx.eval([layer.state for layer in cache])
    return cache, vocabulary


def _step(model: Any, cache: list[Any], tokens: mx.array) -> Step:
    """One step, which leaves the cache as long as it found it."""
    from mlx_lm.models.cache import KVCache

    trimmable = all(type(layer) is KVCache for layer in cache)
    used = cache if trimmable else copy.deepcopy(cache)
    began = time.perf_counter()
    logits = model(tokens, cache=used)
    built = time.perf_counter()
    mx.eval(logits)
    ended = time.perf_counter()
    for layer in cache if trimmable else ():
        layer.trim(tokens.size)
    return Step(ended - began, built - began, logits)


def switch(model: Any, way: str) -> None:
    if way == "stock":
        hooks.unpatch()
    else:
        hooks.patch()


def _race(model: Any, ways: list[str], step: Callable[[], Step]) -> Iterator[dict[str, Any]]:
    first, calls, warm = {}, {}, {}
    for way in ways:
        switch(model, way)
        first[way], calls[way] = (step(), {}) if way == "stock" else _counted(step)
    for way in ways:
        switch(model, way)
        warm[way] = _warm(step)
    graphs: dict[str, list[float]] = {way: [] for way in ways}

    def sample(way: str) -> float:
        switch(model, way)
        if warm[way] < _LONG_SECONDS:
            step()
        count = min(_MOST_STEPS, math.ceil(_SAMPLE_SECONDS / warm[way]))
        taken = [step()[:2] for _ in range(count)]
        graphs[way] += [graph for _, graph in taken]
        return median(whole for whole, _ in taken)

    rounds = _ROUNDS if max(warm.values()) < _LONG_SECONDS else statistics.LEAST_ROUNDS
    samples = timing.interleave({way: partial(sample, way) for way in ways}, rounds)
    for way in ways:
        gain = statistics.ratio(samples["stock"], samples[way])
        yield {
            "way": way,
            "step_ms": median(samples[way]) * 1e3,
            "graph_ms": median(graphs[way]) * 1e3,
            "speedup": gain.middle,
            "low": gain.low,
            "high": gain.high,
            "tuned": calls[way].get("tuned", 0),
            "fallback": calls[way].get("fallback", 0),
            **_difference(first["stock"].logits, first[way].logits),
        }


def _counted(step: Callable[[], Step]) -> tuple[Step, dict[str, int]]:
    """A step and its calls. A fused call with no winner counts only as the calls it became."""
    read = recording.meter()
    with hooks.counting():
        taken = step()
    tuned, fallback = recording.totals(read())
    return taken, {"tuned": tuned, "fallback": fallback}


def _warm(step: Callable[[], Step]) -> float:
    """Run until three windows of steps agree, and give the seconds of one step."""
    deadline, seconds = time.perf_counter() + _WARM_SECONDS, step().seconds
    windows: list[float] = []
    while time.perf_counter() + _WINDOW * seconds < deadline:
        seconds = median(step().seconds for _ in range(_WINDOW))
        windows = [*windows[-2:], seconds]
        if len(windows) == 3 and max(windows) < _STEADY * min(windows):
            break
    return seconds


def _difference(stock: mx.array, other: mx.array) -> dict[str, Any]:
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
