"""Finds the stored verdict that says how to run one step of a model."""

import hashlib
from collections.abc import Iterable
from math import log
from typing import Any

from mlx.utils import tree_flatten

from autotune.results import Strategy, Verdict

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


def nearest(verdicts: Iterable[Verdict], model: str, batch: int, tokens: int) -> Verdict | None:
    """Of the verdicts on this kind of step, the one closest in size."""
    kind = batch > 1, tokens > 1
    alike = (v for v in verdicts if v.model == model and (v.batch > 1, v.tokens > 1) == kind)
    return min(alike, key=lambda v: abs(log(v.batch * v.tokens / (batch * tokens))), default=None)


def runner_up(verdict: Verdict) -> Strategy:
    """Choose the strategy for a step that the verdict would replay, but that cannot be replayed."""
    rates = dict(verdict.rates)
    faster = rates.get(Strategy.TUNED, 0) > _MARGIN * rates.get(Strategy.STOCK, 0)
    return Strategy.TUNED if faster else Strategy.STOCK
