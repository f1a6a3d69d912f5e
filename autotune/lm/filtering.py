"""Lets a batch's caches drop sequences without waiting for the device once in every layer.

A cache's `filter` selects its paddings on the device, and then reads the least of them. Here the
same code is given the offsets and paddings as NumPy's arrays, so there is nothing to wait for.
"""

from collections.abc import Iterable
from copy import copy
from functools import lru_cache, wraps
from typing import Any

import mlx.core as mx

from autotune.lm.adapters import ROLES, Adapter
from autotune.patching.patcher import Function, patcher

_POSITIONS = ("offset", "left_padding")


def hook(adapters: Iterable[Adapter]) -> None:
    """Hook those of these kinds of cache that would wait, and no others."""
    waiting = (each.kind for each in adapters if each.batched and not each.ring)
    patcher.request("filtering", {(kind, "filter"): _on_the_host for kind in waiting})


def _on_the_host(own: Function) -> Function:
    @wraps(own)
    def hooked(cache: Any, *arguments: Any, **keywords: Any) -> Any:
        usual = ROLES[type(cache)] and not keywords and [*map(type, arguments)] == [list]
        if usual and (attributes := _filtered(own, cache, *arguments)):
            return vars(cache).update(attributes)
        return own(cache, *arguments, **keywords)

    return hooked


def _filtered(own: Function, cache: Any, kept: list[int]) -> dict[str, Any] | None:
    """Give the attributes that `filter` would leave, or None if it needs MLX's own arrays."""
    import numpy as np

    if {*map(type, kept)} != {int}:
        return None
    try:
        attributes = vars(shell := copy(cache))
        attributes |= {name: np.array(attributes[name]) for name in _POSITIONS}
        own(shell, _shared(tuple(kept), mx.int32))
        for name in _POSITIONS:
            dtype = getattr(cache, name).dtype
            attributes[name] = copy(_shared(tuple(attributes[name].tolist()), dtype))
    except Exception:  # The cache is untouched, and the real call meets any error of its own.
        return None
    return attributes


@lru_cache(4)
def _shared(values: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """Make an array that every layer can share. On CUDA each new one is an allocation."""
    return mx.array(values, dtype)
