"""Turns a model's list of caches into a step's input arrays, and puts its outputs back.

The arrays are, for each group, its scalars, a batch's positions and its buffers; then those of
each state-space cache.
"""

from collections.abc import Iterator, Sequence
from functools import cache as memoized
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten

from autotune.errors import Fallback
from autotune.lm import frontends, loans
from autotune.lm.adapters import LEAST_GROWTH, LIST, ROLES, STATE, Adapter, Move
from autotune.lm.loans import CacheGroup

KEYS = "keys"
# The most spare slots that are worth reading past a mask.
_MOST_GROWTH = 2048
# Spare slots beyond a real cache's may take this share of the memory that the weights do.
_SPARE_SHARE = 0.035
_PLAIN = frozenset({bool, int, str, type(None)})
# Most of a step's numbers are those of the step before. No graph writes to its inputs.
_shared_scalar = lru_cache(256)(mx.array)


class GroupLayout(NamedTuple):
    """A group's kind of cache, its settings' values, and its places among the caches with keys."""

    adapter: Adapter
    settings: tuple[int, ...]
    members: tuple[int, ...]


class Layout(NamedTuple):
    """All that a capture assumes of the caches, but for their capacity.

    Attributes:
        places: For each entry of the list, `KEYS`, the class of a state-space cache, None, or
            the class of a nested list followed by its own places.
        states: For each state-space cache, the shape and dtype of each of `state_of`, or None.
        notes: For each state-space cache, its other attributes that hold plain values.
    """

    places: tuple[Any, ...]
    groups: tuple[GroupLayout, ...]
    forms: str
    states: tuple[tuple[Any, ...], ...]
    notes: tuple[tuple[tuple[str, Any], ...], ...]


def on_gpu() -> bool:
    return mx.default_device().type == mx.gpu


def on_cuda() -> bool:
    """Say whether MLX now runs on the card that the CUDA back end describes, which is the first."""
    return mx.cuda.is_available() and mx.default_device() == mx.Device(mx.gpu, 0)


def state_of(cache: Any) -> list[Any]:
    return [cache.left_padding, cache.lengths, *cache.cache]


def set_state(cache: Any, arrays: Sequence[Any]) -> None:
    cache.left_padding, cache.lengths, *cache.cache[:] = arrays


def others_of(cache: Any) -> dict[str, Any]:
    """Give a state-space cache's attributes, but for those behind `state_of`."""
    attributes, kind = vars(cache), cache.__class__
    return {name: attributes[name] for name in sorted(attributes.keys() - _behind(kind))}


@memoized
def _behind(kind: type) -> frozenset[str]:
    front = frontends.defining(kind)
    assert front is not None
    return front.state


def describe(entries: Sequence[Any]) -> tuple[int, int | None]:
    """Give the tokens that the caches hold, and the bits of their keys if those are quantized."""
    for cache in entries:
        if type(adapter := ROLES[type(cache)]) is Adapter:
            return getattr(cache, adapter.counters[0], 0), cache.bits if adapter.parts > 1 else None
        if adapter is LIST:
            return describe(cache.caches)
    return 0, None


def scalars(move: Move, first: int, offset: int, make: Any = mx.array) -> list[mx.array]:
    """Give a group's numbers, with `first` for the first slot of its page.

    They are scalars, which MLX takes from a pool. Any longer array is an allocation on CUDA.
    """
    bounds = move.shift, move.length, move.oldest, first, move.row - first
    return [*map(make, (*bounds, offset, move.capacity))]


class Caches:
    """The caller's caches as one step finds them. Only `commit` changes what they hold.

    Attributes:
        extras: The names of attributes that the program has added to any of them.
        flushed_bytes: The size of the buffers to which this step has moved the rows of pages.
    """

    def __init__(self, entries: Sequence[Any], rows: int = 0) -> None:
        """With `rows`, a batch is padded to so many sequences, if `loan.rows` then says so."""
        self.layers: list[Any] = []
        self.states: list[Any] = []
        self.extras: set[str] = set()
        self._notes: list[tuple[tuple[str, Any], ...]] = []
        self.flushed_bytes = 0
        try:
            places = self._place(entries)
            states = tuple([tuple(map(_form, state_of(cache))) for cache in self.states])
            if not (self.layers or states) or not all(any(forms[2:]) for forms in states):
                raise Fallback(loans.EMPTY, lasting=False)
            if len(set(map(id, self.states))) < len(self.states):
                raise Fallback("its list of caches holds one of them twice")
            self.loan, self._attributes = loans.borrow(self.layers, 0 if states else rows)
        except (AttributeError, LookupError, TypeError):
            raise Fallback("its cache holds something that replay does not know") from None
        self.groups = self.loan.groups
        self.extras |= self.loan.extras
        groups = (GroupLayout(g.adapter, g.settings, tuple(g.members)) for g in self.groups)
        self.layout = Layout(places, tuple(groups), self.loan.forms, states, tuple(self._notes))

    def _place(self, entries: Sequence[Any]) -> tuple[Any, ...]:
        # Most models have only keys and values, and this is paid for at every step.
        if {type(ROLES[kind]) for kind in set(map(type, entries))} == {Adapter}:
            self.layers += entries
            return (KEYS,) * len(entries)
        places: list[Any] = []
        for cache in entries:
            if type(role := ROLES[type(cache)]) is Adapter:
                self.layers.append(cache)
                places.append(KEYS)
            elif role is STATE:
                self.states.append(cache)
                others = others_of(cache)
                notes = {name: value for name, value in others.items() if type(value) in _PLAIN}
                self._notes.append(tuple(notes.items()))
                self.extras.update(others.keys() - notes.keys())
                places.append(type(cache))
            elif role is LIST:
                self.extras |= vars(cache).keys() - {"caches"}
                places.append((type(cache), *self._place(cache.caches)))
            elif cache is None:
                places.append(None)
            else:
                raise Fallback(f"replay does not know its kind of cache, {type(cache).__name__}")
        return tuple(places)

    def kinds(self) -> set[type]:
        """Give the classes of all the caches."""
        places = [place for _, place in tree_flatten(self.layout.places)]
        return {g.adapter.kind for g in self.groups} | {p for p in places if isinstance(p, type)}

    def growth(self, weight_bytes: int) -> int:
        """Give the slots by which buffers grow: as many as cost little beside the weights."""
        if not on_gpu():
            # Its steps are long beside a capture, and every spare slot costs it arithmetic.
            return LEAST_GROWTH
        each = sum(b.nbytes // max(g.capacity, 1) for g in self.groups for b in g.buffers)
        extra = int(_SPARE_SHARE * weight_bytes) // max(each * LEAST_GROWTH, 1)
        return min((1 + extra) * LEAST_GROWTH, _MOST_GROWTH)

    def moves(self, tokens: int, growth: int) -> list[Move]:
        """Work out each group's step. Arrays that the program holds must stay the caches' own."""
        held, moves = self.loan.held, []
        for group in self.groups:
            first = self.layers[group.members[0]]
            moves.append(
                move := group.adapter.move(first, group.capacity, tokens, growth * (not held))
            )
            if held and (move.capacity != group.capacity or (group.adapter.ring and tokens > 1)):
                raise Fallback(
                    "the program holds an array that its cache is about to replace", False
                )
        return moves

    def placeholders(self, capacities: Sequence[int]) -> list[mx.array]:
        """Give arrays like those of `inputs` without pages, which are never evaluated."""
        arrays: list[mx.array] = []
        for group, slots in zip(self.groups, capacities, strict=True):
            arrays += scalars(Move(0, 0, slots, {}), 0, 0)
            arrays += [mx.zeros_like(array) for array in group.advanced or group.positions[:2]]
            arrays += [mx.zeros((*b.shape[:2], slots, b.shape[3]), b.dtype) for b in group.buffers]
        return arrays + [mx.zeros_like(array) for array in self.state_arrays()]

    def state_arrays(self) -> list[mx.array]:
        return [array for cache in self.states for array in state_of(cache) if array is not None]

    def offset(self, group: CacheGroup) -> int:
        """Give the position of a step's first token. A batch has those on the device."""
        return self._attributes[group.members[0]].get("offset", 0)

    def inputs(
        self,
        moves: Sequence[Move],
        tokens: int,
        paged: bool,
        fresh: bool = False,
        joined: bool = False,
    ) -> tuple[list[mx.array], list[mx.array]]:
        """Give the step's arrays and its pages. With `fresh`, the pages are empty.

        With `joined`, each group has one page for all of its members, here and in `commit`.
        """
        self._joined = joined
        arrays: list[mx.array] = []
        pages: list[mx.array] = []
        self._fitted: list[tuple[int, list[mx.array]] | None] = []
        for group, move in zip(self.groups, moves, strict=True):
            paging = paged and group.adapter.parts == 1
            if group.span and paging and not fresh and group.continues(move, tokens):
                first, buffers = group.span[0], group.buffers
            else:
                self.flushed_bytes += group.flush()
                first, buffers = move.row, group.fit(move, paging)
            arrays += scalars(move, first, self.offset(group), _shared_scalar)
            arrays += group.advanced or group.positions[:2]
            arrays += buffers
            pages += group.pages_as(joined) if paging else ()
            self._fitted.append((first, buffers) if paging else None)
        return arrays + self.state_arrays(), pages

    def commit(
        self, moves: Sequence[Move], tokens: int, outputs: Iterator[mx.array], kept: Sequence[bool]
    ) -> None:
        """Leave the caches as the model's own code would have.

        This drops the hold on old buffers, which lets MLX write to those in place.

        Args:
            kept: For each array of a state, whether the model's code changes it in place.
        """
        for group, move, paging in zip(self.groups, moves, self._fitted, strict=True):
            group.advanced = list(islice(outputs, len(group.positions[:2])))
            if paging:
                group.pages = list(islice(outputs, 1 if self._joined else len(group.members)))
                group.span, group.buffers = (paging[0], move.row + tokens), paging[1]
            elif self.loan.held:
                for handle in group.buffers:
                    handle[...] = next(outputs)
            else:
                group.buffers = list(islice(outputs, len(group.buffers)))
            group.capacity, group.clean_from = move.capacity, max(group.clean_from, move.length)
            for name, value in move.counters.items():
                for index in group.members:
                    self._attributes[index][name] = value
        in_place = iter(kept)
        for cache in self.states:
            arrays = state_of(cache)
            for index, handle in enumerate(arrays):
                if handle is not None and next(in_place):
                    handle[...] = next(outputs)
                elif handle is not None:
                    arrays[index] = next(outputs)
            set_state(cache, arrays)


def _form(array: Any) -> Any:
    return None if array is None else (array.shape, array.dtype)
