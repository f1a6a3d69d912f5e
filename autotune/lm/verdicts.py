"""Decides how a model's steps of one size are run, and finds the decision that a step follows."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from math import log
from statistics import median
from typing import Any

from mlx.utils import tree_flatten

from autotune import backends
from autotune.measure import statistics
from autotune.results import Strategy, Verdict


def fingerprint(model: Any) -> str:
    """The same for a model with random weights or fewer layers, if it has one of each kind."""
    matrices = {
        (".".join(p for p in path.split(".") if not p.isdigit()), array.shape, str(array.dtype))
        for path, array in tree_flatten(model.parameters())
        if array.ndim > 1 and path.endswith(("weight", "scales"))
    }
    return hashlib.sha256(repr((type(model).__module__, sorted(matrices))).encode()).hexdigest()[
        :16
    ]


def decide(
    model: Any, name: str, batch: int, tokens: int, samples: Mapping[Strategy, Sequence[float]]
) -> Verdict:
    """From interleaved seconds a step: the fastest way of those that beat stock beyond noise."""
    gains = {
        way: statistics.ratio(samples[Strategy.STOCK], times) for way, times in samples.items()
    }
    proved = [way for way, gain in gains.items() if gain.low > 1]
    way = max(proved, key=lambda way: gains[way].middle, default=Strategy.STOCK)
    rates = tuple((way, batch * tokens / median(times)) for way, times in samples.items())
    backend = backends.current()
    subject = fingerprint(model), name, batch, tokens
    return Verdict(backend.device, backend.environment, *subject, way, rates)


def nearest(verdicts: Iterable[Verdict], model: str, batch: int, tokens: int) -> Verdict | None:
    """Of the verdicts on this kind of step, the one closest in size."""
    kind = batch > 1, tokens > 1
    alike = (v for v in verdicts if v.model == model and (v.batch > 1, v.tokens > 1) == kind)
    return min(alike, key=lambda v: abs(log(v.batch * v.tokens / (batch * tokens))), default=None)


def runner_up(verdict: Verdict) -> Strategy:
    """The way for steps that the verdict would replay, but that cannot be."""
    rates = dict(verdict.rates)
    faster = rates.get(Strategy.TUNED, 0) > statistics.MARGIN * rates.get(Strategy.STOCK, 0)
    return Strategy.TUNED if faster else Strategy.STOCK
