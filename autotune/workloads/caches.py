"""Makes mlx-lm's caches of any length, lazily, without reading a prompt of that length."""

import copy
from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from autotune.ops.problem import cdiv

Cache = list[Any]


def empty(model: Any) -> Cache:
    from mlx_lm.models.cache import make_prompt_cache

    return make_prompt_cache(model)


def lengthened(cache: Cache, count: int) -> Cache:
    """Copy a cache, and fill it to `count` tokens by repeating its keys and values."""
    longer = copy.deepcopy(cache)
    for layer in _growing(longer):
        held = min(layer.offset, layer.keys.shape[2])
        pair = [part[:, :, :held] for part in (layer.keys, layer.values)]
        # The buffer is filled before it grows, so that it grows in whole steps as in generation.
        for end in (min(count, layer.keys.shape[2]), count):
            if (more := end - layer.offset) > 0:
                tiled = (mx.tile(part, (1, 1, cdiv(more, held), 1)) for part in pair)
                layer.update_and_fetch(*(part[:, :, :more] for part in tiled))
    return longer


def can_batch(model: Any, cache: Cache) -> bool:
    """Try a step of two sequences. Some caches cannot merge, and some models need one offset."""
    try:
        model(mx.zeros((2, 1), mx.int32), cache=batched(cache, 2))
    except Exception:  # An architecture's code may raise anything.
        return False
    return True


def batched(cache: Cache, count: int) -> Cache:
    """Copy a cache for `count` sequences, in the form that the batch generator gives it."""
    return [layer.merge([layer] * count) for layer in cache] if count > 1 else copy.deepcopy(cache)


def bytes_per_token(cache: Cache) -> int:
    parts = (part for layer in _growing(cache) for part in (layer.keys, layer.values))
    return sum(part.nbytes // part.shape[2] for part in parts)


def _growing(cache: Cache) -> Iterator[Any]:
    """Yield the layers that hold keys. A state-space layer is the same size after any context."""
    for layer in cache:
        if hasattr(layer, "caches"):
            yield from _growing(layer.caches)
        elif isinstance(getattr(layer, "keys", None), mx.array):
            yield layer
