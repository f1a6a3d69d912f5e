"""Keeps a cache's latest rows in a page, and writes them to its buffers when anyone looks.

Writing to the buffers costs two launches a layer, and a copy of them while the step before still
runs. So a replayed step takes `keys` and `values` out of the cache object and leaves a `Page`.
Attributes on the cache's class, which are consulted only while those two are absent, bring them
back. They stay on the class, since a paged cache may outlive `unpatch()`.
"""

from contextlib import suppress
from copy import copy
from functools import cache as memoized
from typing import Any, NamedTuple

import mlx.core as mx

NAME = "_autotune_page"


class Page(NamedTuple):
    """The first of `rows` stand for the buffers' slots from `first` up to `end`."""

    keys: mx.array
    values: mx.array
    rows: mx.array
    first: int
    end: int


def flush(cache: Any) -> None:
    """Give the cache its buffers back, unless the program has put others in their place."""
    held = vars(cache)
    if (page := held.get(NAME)) is None:
        return
    size, count = page.keys.shape[3], page.end - page.first
    for name, columns in (("keys", slice(size)), ("values", slice(size, None))):
        buffer = copy(getattr(page, name))
        buffer[:, :, page.first : page.end] = page.rows[:, :, :count, columns]
        held.setdefault(name, buffer)
    held.pop(NAME, None)


def _settled(cache: Any) -> dict[str, Any]:
    """The cache's attributes, as stock would have left them."""
    held = vars(cache)
    if NAME in held:
        flush(cache)
        # Stock's buffers are evaluated with the logits, and so can be handed to another thread.
        with suppress(RuntimeError, ValueError):
            mx.async_eval(held["keys"], held["values"])
    return held


class _Absent:
    """Stands on a class for an attribute that a page has displaced."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, cache: Any, kind: type) -> Any:
        if cache is None or self._name not in (held := _settled(cache)):
            raise AttributeError(f"{kind.__name__!r} object has no attribute {self._name!r}")
        return held[self._name]


@memoized
def prepare(kind: Any) -> None:
    """Before a cache of this class is given a page. Copying and pickling read `__getstate__`."""

    def state(cache: Any) -> object:
        _settled(cache)
        return super(kind, cache).__getstate__()

    kind.keys, kind.values, kind.__getstate__ = _Absent("keys"), _Absent("values"), state
