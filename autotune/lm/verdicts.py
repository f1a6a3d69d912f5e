"""Finds the stored verdict that says how to run one step of a model."""

import hashlib
from collections.abc import Iterable
from math import log
from typing import Any

from mlx.utils import tree_flatten

from autotune.results import Strategy, Verdict

# The cached tokens of the shortest race, and of every verdict that records no context.
SHORT_CONTEXT = 64
# Tuned calls must have been this much faster than stock to be worth their hooks.
_MARGIN = 1.03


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


def with_cache(model: str, kv_bits: int | None) -> str:
    """Give the `Verdict.model` of a fingerprint's steps over a cache of this many bits."""
    return f"{model}/kv{kv_bits}" if kv_bits else model


def nearest(
    verdicts: Iterable[Verdict], model: str, batch: int, tokens: int, context: int = SHORT_CONTEXT
) -> Verdict | None:
    """Find the verdict on this kind of step that is closest in size and in cached tokens.

    Closeness is by ratio, so verdicts at 64 and 16,384 cached tokens meet at 1,024.
    """

    def distance(verdict: Verdict) -> float:
        lengths = max(verdict.context, SHORT_CONTEXT) / max(context, SHORT_CONTEXT)
        return abs(log(verdict.batch * verdict.tokens / (batch * tokens))) + abs(log(lengths))

    kind = batch > 1, tokens > 1
    alike = (v for v in verdicts if v.model == model and (v.batch > 1, v.tokens > 1) == kind)
    return min(alike, key=lambda verdict: (distance(verdict), -verdict.context), default=None)


def runner_up(verdict: Verdict) -> Strategy:
    """Choose the strategy for a step that the verdict would replay, but that cannot be replayed."""
    rates = dict(verdict.rates)
    faster = rates.get(Strategy.TUNED, 0) > _MARGIN * rates.get(Strategy.STOCK, 0)
    return Strategy.TUNED if faster else Strategy.STOCK
