"""Makes mlx-lm's caches of any length, lazily, without reading a prompt of that length."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from autotune.ops.problem import cdiv

Cache = list[Any]


def empty(model: Any) -> Cache:
    from mlx_lm.models.cache import make_prompt_cache

    return make_prompt_cache(model)


def lengthened(cache: Cache, count: int, kv_bits: int | None = None) -> Cache:
    """Copy a cache so that it holds `count` tokens, by repeating its keys and values."""
    longer = copy.deepcopy(cache)
    for layer in _growing(longer):
        held = min(layer.offset, layer.keys.shape[2])
        pair = [part[:, :, :held] for part in (layer.keys, layer.values)]
        # The buffer is filled before it grows, so that it grows in whole steps as in generation.
        # The last token comes alone, which cuts a sliding window's buffer down to the window.
        for end in (min(count - 1, layer.keys.shape[2]), count - 1, count):
            if (more := end - layer.offset) > 0:
                tiled = (mx.tile(part, (1, 1, cdiv(more, held), 1)) for part in pair)
                layer.update_and_fetch(*(part[:, :, :more] for part in tiled))
    return quantized(longer, kv_bits)


def quantized(cache: Cache, kv_bits: int | None) -> Cache:
    """Quantize each layer that mlx-lm can, as its `--kv-bits` does."""
    layers = list(cache)
    for index, layer in enumerate(cache):
        if kv_bits and hasattr(layer, "to_quantized"):
            with suppress(NotImplementedError):
                layers[index] = layer.to_quantized(bits=kv_bits)
    return layers


def why_unquantizable(model: Any, kv_bits: int) -> str | None:
    """Say why mlx-lm cannot run this model over a quantized cache, as with attention sinks."""
    try:
        model(mx.zeros((1, 1), mx.int32), cache=quantized(empty(model), kv_bits))
    except Exception as error:  # An architecture's code may raise anything.
        return f"mlx-lm cannot run this model over a quantized cache ({error})"
    return None


def why_partly_quantized(cache: Cache) -> str | None:
    """Say how many layers hold keys that `quantized` leaves as they are, if any do."""
    if left := len(list(_growing(quantized(copy.deepcopy(cache), 8)))):
        return f"--kv-bits leaves out {left} layers, whose kind of cache mlx-lm cannot quantize"
    return None


def can_trim(cache: Cache, count: int) -> bool:
    """Say whether rejected drafts could be taken out of the cache once it holds `count` tokens."""
    return all(layer.is_trimmable() for layer in lengthened(cache, count))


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


def bytes_at(cache: Cache, count: int, kv_bits: int | None = None) -> int:
    """Give the cache's size once it holds `count` tokens."""
    states = [layer.state for layer in lengthened(cache, count, kv_bits)]
    return sum(getattr(part, "nbytes", 0) for _, part in tree_flatten(states))


def _growing(cache: Cache) -> Iterator[Any]:
    """Yield the layers that hold keys. A state-space layer is the same size after any context."""
    for layer in cache:
        if hasattr(layer, "caches"):
            yield from _growing(layer.caches)
        elif isinstance(getattr(layer, "keys", None), mx.array):
            yield layer
