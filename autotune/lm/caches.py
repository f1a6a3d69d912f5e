"""Turns a model's list of caches into a step's input arrays, and puts its outputs back.

Every step runs this, so it reads a few attributes of each layer and makes a few scalars for all.
The inputs are the tokens, then each group's arrays, then the arrays of each state-space cache.
"""

from collections.abc import Iterator, Sequence
from functools import cache as memoized
from typing import Any, NamedTuple

import mlx.core as mx

from autotune.lm import pages
from autotune.lm.adapters import Adapter, Move, adapters
from autotune.lm.groups import Group
from autotune.lm.refusal import Refusal

EMPTY = "its cache was still empty"
DISAGREE = "its layers' caches differ in their offsets or padding"
# mlx-lm's own growth, and the most spare slots that are worth reading past a mask.
_LEAST_GRANULE, _MOST_GRANULE = 256, 2048
# Spare slots beyond mlx-lm's own may take this share of the memory that the weights do.
_SPARE_SHARE = 0.035


class GroupLayout(NamedTuple):
    """Caches of one kind in one state: their count, and their settings' values."""

    adapter: Adapter
    paged: bool
    layers: int
    settings: tuple[int, ...]


class Layout(NamedTuple):
    """All that a trace assumes of the caches, but for the shapes of their arrays.

    Attributes:
        places: For each entry of the list: the index of its group, `STATE`, None, or for a
            `CacheList` a tuple of the same.
        states: For each state-space cache, which of `state_of` are arrays and not None.
    """

    places: tuple[Any, ...]
    groups: tuple[GroupLayout, ...]
    states: tuple[tuple[bool, ...], ...]


STATE = "state"


def on_gpu() -> bool:
    return mx.default_device().type == mx.gpu


def state_of(cache: Any) -> list[Any]:
    return [cache.left_padding, cache.lengths, *cache.cache]


def set_state(cache: Any, present: Sequence[bool], arrays: Iterator[mx.array]) -> None:
    cache.left_padding, cache.lengths, *held = (next(arrays) if p else None for p in present)
    cache.cache[:] = held


@memoized
def containers() -> tuple[type, type]:
    """The classes of a state-space cache and of a nested list."""
    from mlx_lm.models.cache import ArraysCache, CacheList

    return ArraysCache, CacheList


class Caches:
    """The caller's caches as one step finds them. Only `commit` changes them.

    With `paged`, the step appends to a page for each cache that is not quantized.
    """

    __slots__ = ("_by_state", "_paged", "groups", "layout", "leaves", "states")

    def __init__(self, entries: Sequence[Any], paged: bool = False) -> None:
        self._paged = paged
        self._by_state: dict[object, Group] = {}
        self.states: list[Any] = []
        self.leaves: list[Any] = []
        try:
            places = self._place(entries)
            states = tuple(tuple([a is not None for a in state_of(c)]) for c in self.states)
        except (AttributeError, TypeError, IndexError):
            raise Refusal("its cache holds something that replay does not know") from None
        if not self.leaves or not all(any(present[2:]) for present in states):
            raise Refusal(EMPTY, lasting=False)
        if len(set(map(id, self.leaves))) < len(self.leaves):
            raise Refusal("its list of caches holds one of them twice")
        self.groups = list(self._by_state.values())
        self.layout = Layout(places, tuple(map(_layout_of, self.groups)), states)
        # A model makes one mask for all layers of a kind, which must then hold the same keys.
        if len({(g.adapter, g.settings) for g in self.layout.groups}) < len(self.groups):
            raise Refusal(DISAGREE)

    @property
    def paged(self) -> bool:
        return any(group.paged for group in self.groups)

    def _place(self, entries: Sequence[Any]) -> tuple[Any, ...]:
        known, (state_kind, list_kind), by_state = adapters(), containers(), self._by_state
        places: list[Any] = []
        for cache in entries:
            kind = type(cache)
            if adapter := known.get(kind):
                held = cache.__dict__
                if (page := held.get(pages.NAME)) and ("keys" in held or "values" in held):
                    pages.flush(cache)
                    page = None
                if (keys := page.keys if page else cache.keys) is None:
                    raise Refusal(EMPTY, lasting=False)
                capacity, span = (
                    (keys if adapter.parts == 1 else keys[0]).shape[2],
                    page and page[3:],
                )
                if "update_and_fetch" in held:
                    raise Refusal("its cache has a hook on update_and_fetch")
                group = by_state.get(key := (kind, capacity, adapter.state(cache)))
                if group is None:
                    paged = self._paged and adapter.parts == 1
                    group = by_state[key] = Group(len(by_state), adapter, paged, capacity, [], span)
                elif group.span != span:
                    # The program has looked at some layers only.
                    group.flush()
                    pages.flush(cache)
                group.caches.append(cache)
                self.leaves.append(cache)
                places.append(group.index)
            elif kind is state_kind:
                self.states.append(cache)
                self.leaves.append(cache)
                places.append(STATE)
            elif kind is list_kind:
                places.append(self._place(cache.caches))
            elif cache is None:
                places.append(None)
            else:
                raise Refusal(f"replay does not know its kind of cache, {kind.__name__}")
        return tuple(places)

    def granule(self, weight_bytes: int) -> int:
        """The slots by which buffers grow: as many as cost little memory beside the weights."""
        if not on_gpu():
            # Its steps are long beside a trace, and every spare slot costs it arithmetic.
            return _LEAST_GRANULE
        each = sum(b.nbytes // max(g.capacity, 1) for g in self.groups for b in g.buffers())
        extra = int(_SPARE_SHARE * weight_bytes) // max(each * _LEAST_GRANULE, 1)
        return min((1 + extra) * _LEAST_GRANULE, _MOST_GRANULE)

    def moves(self, tokens: int, granule: int) -> list[Move]:
        return [g.adapter.move(g.caches[0], g.capacity, tokens, granule) for g in self.groups]

    def inputs(self, tokens: mx.array, moves: Sequence[Move], poison: float = 0) -> list[mx.array]:
        """The step's arrays. With `poison`, copies whose spare slots hold that value."""
        arrays = [tokens]
        for group, move in zip(self.groups, moves, strict=True):
            arrays += group.inputs(move, tokens.shape[1], poison)
        for cache in self.states:
            arrays += [array for array in state_of(cache) if array is not None]
        return arrays

    def commit(self, moves: Sequence[Move], tokens: int, outputs: Iterator[mx.array]) -> None:
        """Leave the caches as the model's own code would have."""
        for group, move in zip(self.groups, moves, strict=True):
            group.commit(move, tokens, outputs)
        for cache, present in zip(self.states, self.layout.states, strict=True):
            set_state(cache, present, outputs)


def _layout_of(group: Group) -> GroupLayout:
    settings = tuple([getattr(group.caches[0], name) for name in group.adapter.settings])
    return GroupLayout(group.adapter, group.paged, len(group.caches), settings)
