"""Finds the stored verdict that says how to run one step of a model."""

import hashlib
from collections.abc import Collection, Iterable
from math import log
from typing import Any

from mlx.utils import tree_flatten

from autotune.results import Strategy, Verdict

# The cached tokens of the shortest race, and of every verdict that records no context.
SHORT_CONTEXT = 64
# Tuned calls must have been this much faster than stock to be worth their hooks.
_MARGIN = 1.03


def fingerprint(model: Any) -> str:
    """Name what a model's steps compute, by the roles, shapes and formats of its weights.

    The name is the same through any front end, with random weights, with fewer layers if there is
    one of each kind, with a LoRA adapter, and for the backbone without its head.
    """
    return fingerprints(model)[0]


def fingerprints(model: Any) -> tuple[str, str]:
    """Give the `fingerprint`, and then the one under which release 0.1 stored the verdicts."""
    forms = {(path, array.shape, array.dtype) for path, array in _weights(model)}
    roles = {(p[-2:], s, str(dtype) * (len(s) > 1)) for p, s, dtype in forms if "lm_head" not in p}
    matrices = {(".".join(path), s, str(dtype)) for path, s, dtype in forms if len(s) > 1}
    return _digest(sorted(roles)), _digest((type(model).__module__, sorted(matrices)))


def _weights(model: Any) -> list[tuple[tuple[str, ...], Any]]:
    """List the weights and scales by their paths, less any index and any adapter's wrapper."""
    layers = model.named_modules()
    wrappers = {path for path, layer in layers if "lora_a" in layer or "original_layer" in layer}
    found = []
    for path, array in tree_flatten(model.parameters()):
        parts = path.split(".")
        if ".".join(parts[:-2]) in wrappers:
            del parts[-2]
        if path.endswith(("weight", "scales")):
            found.append((tuple(part for part in parts if not part.isdigit()), array))
    return found


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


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


def followed(
    verdicts: Collection[Verdict], names: Iterable[str], kv_bits: int | None, *step: int
) -> Verdict | None:
    """Find the `nearest` verdict under the first of a model's `fingerprints` that has any."""
    found = (nearest(verdicts, with_cache(name, kv_bits), *step) for name in names)
    return next(filter(None, found), None)


def runner_up(verdict: Verdict) -> Strategy:
    """Choose the strategy for a step that the verdict would replay, but that cannot be replayed."""
    rates = dict(verdict.rates)
    faster = rates.get(Strategy.TUNED, 0) > _MARGIN * rates.get(Strategy.STOCK, 0)
    return Strategy.TUNED if faster else Strategy.STOCK
