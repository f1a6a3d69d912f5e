"""Holds a list of caches' arrays between replayed steps, and gives them back when anyone looks.

Writing a step's rows to the buffers costs two launches a layer, so they may wait in a page. While
the arrays are on loan they are out of each cache's attributes, and a hook on its class returns them
at any access. So a program only ever sees a cache as stock would have left it.
"""

import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache as memoized
from itertools import islice, repeat
from operator import is_
from typing import Any

import mlx.core as mx

from autotune.errors import Fallback
from autotune.lm import filtering, padding
from autotune.lm.adapters import LEAST_GROWTH, ROLES, Adapter, Move, resized
from autotune.ops.append.problem import PAGE_ROWS
from autotune.ops.problem import cdiv
from autotune.patching.patcher import Hooks, patcher

EMPTY = "its cache was still empty"
DISAGREE = "its layers' caches differ in their offsets or padding"
_NAME = "_autotune_loan"
# Each of these could show a cache's arrays. Copying and pickling ask for one of them first.
_REVEALING = frozenset({"__dict__", "__class__", "__reduce_ex__", "__reduce__", "__getstate__"})

_loans: weakref.WeakSet["Loan"] = weakref.WeakSet()
_lock = threading.RLock()
# An object's attributes, past the hook. It takes the object and "__dict__".
_attribute = object.__getattribute__


@dataclass(slots=True)
class CacheGroup:
    """The caches of one kind and with the same settings, which a step moves together.

    Attributes:
        members: Their places among the loan's caches.
        buffers: Each one's keys and then its values, without the rows of its page.
        positions: For a batch, each one's offsets and then its left paddings.
        advanced: The offsets and paddings that all of them have after the last step.
        pages: One for each member, or all of those joined along their first axis.
        span: The slots that the `pages` hold, if there are any.
        clean_from: The slot from which the buffers are known to hold zeros.
        unpadded: The buffers from before a batch was padded, until its first step.
        dense: Whether the buffers are known to be no views, which each launch would copy.
    """

    adapter: Adapter
    settings: tuple[int, ...]
    capacity: int
    members: list[int] = field(default_factory=list)
    buffers: list[mx.array] = field(default_factory=list)
    positions: list[mx.array] = field(default_factory=list)
    advanced: list[mx.array] = field(default_factory=list)
    pages: list[mx.array] = field(default_factory=list)
    span: tuple[int, int] | None = None
    clean_from: int = sys.maxsize
    unpadded: list[mx.array] = field(default_factory=list)
    dense: bool = False

    @property
    def slots_in_use(self) -> int:
        """Count the slots that may hold keys, in the strides by which a real cache grows."""
        return min(self.capacity, cdiv(self.clean_from, LEAST_GROWTH) * LEAST_GROWTH)

    def flush(self) -> int:
        """Move the pages' rows to the buffers, and give the bytes of those that were written."""
        if self.span is None:
            return 0
        (first, end), pairs = self.span, zip(self.buffers[::2], self.buffers[1::2], strict=True)
        for page, (keys, values) in zip(self.pages_as(False), pairs, strict=True):
            rows, size = page[:, :, : end - first], keys.shape[3]
            keys[:, :, first:end], values[:, :, first:end] = rows[..., :size], rows[..., size:]
        self.span, self.pages = None, []
        return sum(buffer.nbytes for buffer in self.buffers)

    def continues(self, move: Move, tokens: int) -> bool:
        """Say whether the step's rows can go into the pages that there are."""
        if self.span is None or move.arrange or move.capacity != self.capacity:
            return False
        first, end = self.span
        # A trim leaves rows to be overwritten. In a ring, those after the step's are still needed.
        follows = move.row == end or (first <= move.row < end and move.length == move.row + tokens)
        return follows and move.row + tokens <= first + PAGE_ROWS

    def fit(self, move: Move, paged: bool) -> list[mx.array]:
        """Give the buffers for a step that starts with no page.

        Their spare slots hold zeros: a mask does not keep a NaN out of a sum.
        """
        if move.arrange:
            # The counters must change with this, so the result is kept only by `commit`.
            self.unpadded = []
            return [mx.contiguous(move.arrange(buffer)) for buffer in self.buffers]
        if self.unpadded or move.capacity != self.capacity:
            # A server's every request brings this about, so it is two launches for each buffer.
            held = (buffer[:, :, : move.length] for buffer in self.unpadded or self.buffers)
            self.buffers = [resized(each, move.capacity, len(self.buffers[0])) for each in held]
            self.capacity, self.dense, self.unpadded = move.capacity, False, []
        elif move.length < min(self.clean_from, self.capacity):
            for buffer in self.buffers:
                buffer[:, :, move.length : min(self.clean_from, self.capacity)] = 0
        self.clean_from = min(self.clean_from, move.length)
        if paged and not self.dense:
            self.buffers, self.dense = list(map(mx.contiguous, self.buffers)), True
        return self.buffers

    def pages_as(self, joined: bool) -> list[mx.array]:
        """Give the pages, or blank ones, as one array or as one for each member."""
        count = 1 if joined else len(self.members)
        if len(self.pages) == count:
            return self.pages
        if self.pages:
            return [mx.concatenate(self.pages)] if joined else mx.split(self.pages[0], count)
        times, pairs = (
            len(self.members) // count,
            zip(self.buffers[::2], self.buffers[1::2], strict=True),
        )
        forms = [
            ((times * k.shape[0], k.shape[1], PAGE_ROWS, k.shape[3] + v.shape[3]), k.dtype)
            for k, v in islice(pairs, count)
        ]
        blanks = {form: mx.zeros(*form) for form in set(forms)}
        return [blanks[form] for form in forms]


class Loan:
    """The arrays of some caches. It keeps none of the caches alive.

    Attributes:
        forms: The shapes and dtypes of the buffers, but for their capacity.
        extras: The names of attributes that the program has added to any of the caches.
        batched: Whether they are a batch's, even one of a single sequence.
        held: Whether the program holds one of the arrays, and so would see a change at once.
        rows: The sequences that the arrays have been padded to, or 0 if they have not been.
    """

    def __init__(self, caches: Sequence[Any], rows: int) -> None:
        self.rows, self._asked_rows = 0, rows
        self.held = any(map(_is_held, caches))
        self.extras: set[str] = set()
        self._caches = [weakref.ref(cache) for cache in caches]
        self._kinds = list(map(type, caches))
        self._packings: list[Any] = []
        self._sizes: list[int] = []
        groups: dict[object, CacheGroup] = {}
        for index, cache in enumerate(caches):
            adapter, attributes = ROLES[type(cache)], vars(cache)
            if attributes["keys"] is None:
                raise Fallback(EMPTY, lasting=False)
            keys, values = attributes["keys"], attributes["values"]
            buffers = [keys, values] if adapter.parts == 1 else [*keys, *values]
            settings = tuple(attributes[name] for name in adapter.settings)
            capacity = buffers[0].shape[2]
            group = groups.setdefault((adapter, settings), CacheGroup(adapter, settings, capacity))
            # A model makes one mask for all layers of a kind, which must then hold the same keys.
            if any(buffer.shape[2] != group.capacity for buffer in buffers):
                raise Fallback(DISAGREE)
            group.members.append(index)
            group.buffers += buffers
            group.positions += [attributes[name] for name in adapter.lent[2:]]
            self._packings.append((keys, values) if adapter.parts > 1 else None)
            self.extras |= attributes.keys() - adapter.attributes
        self.groups = list(groups.values())
        dictionaries = _dictionaries(caches)
        if not (self._counters_agree(dictionaries) and all(map(_positions_agree, self.groups))):
            raise Fallback(DISAGREE)
        self.batched = bool(self.groups) and all(group.adapter.batched for group in self.groups)
        if rows and self.batched and not self.held:
            self._pad(rows)
        buffers = [buffer for group in self.groups for buffer in group.buffers]
        # A string keeps its hash, which every step asks for.
        self.forms = repr([(*b.shape[:2], *b.shape[3:], b.dtype) for b in buffers])
        if caches:
            self._take(dictionaries)

    def _pad(self, rows: int) -> None:
        if padding.is_affordable([b for group in self.groups for b in group.buffers], rows):
            self.rows = rows
            for group in self.groups:
                group.unpadded = group.buffers
                group.buffers = [resized(each, group.capacity, rows) for each in group.buffers]
                group.advanced = padding.repeated(group.positions[:2], rows)

    def _take(self, dictionaries: list[dict[str, Any]]) -> None:
        with _lock:
            _loans.add(self)
            adapters = [role for role in ROLES.copy().values() if type(role) is Adapter]
            patcher.request(_NAME, _hooks(*adapters))
            filtering.hook(adapters)
            for group in self.groups:
                for attributes in map(dictionaries.__getitem__, group.members):
                    attributes[_NAME] = self
                    for name in group.adapter.lent:
                        del attributes[name]
            self._sizes = list(map(len, dictionaries))
            if not self.held:
                self._packings = [each and tuple(map(type, each)) for each in self._packings]

    def _counters_agree(self, dictionaries: list[dict[str, Any]]) -> bool:
        for group in self.groups:
            states = list(map(group.adapter.state, map(dictionaries.__getitem__, group.members)))
            if states.count(states[0]) < len(states):
                return False
            if group.settings != states[0][len(states[0]) - len(group.settings) :]:
                return False
        return True

    def covers(self, caches: Sequence[Any], dictionaries: list[dict[str, Any]], rows: int) -> bool:
        """Say whether these are the loan's caches, changed in nothing but their counters."""
        return (
            rows == self._asked_rows
            and list(map(len, dictionaries)) == self._sizes
            and all(map(is_, caches, map(weakref.ref.__call__, self._caches)))
            and list(map(type, caches)) == self._kinds
            and self._counters_agree(dictionaries)
        )

    def give_back(self) -> None:
        """Put the arrays back in the caches. If this is interrupted, it can be done again."""
        with _lock:
            flushed = [group for group in self.groups if group.flush()]
            for group in self.groups:
                if group.adapter.batched and not self.held:
                    # Another batch that takes this one in would be made as roomy as it.
                    batch, slots = len(group.positions[0]), group.slots_in_use
                    group.buffers = group.unpadded or [b[:batch, :, :slots] for b in group.buffers]
                    group.advanced = [array[:batch] for array in group.advanced]
                for index in range(0, len(group.positions) * bool(group.advanced), 2):
                    if group.adapter.front.offsets_in_place:
                        group.positions[index][...] = group.advanced[0]
                    else:
                        group.positions[index] = group.advanced[0].__copy__()
                    group.positions[index + 1][...] = group.advanced[1]
                buffers, positions = iter(group.buffers), iter(group.positions)
                for index in group.members:
                    arrays = self._unpacked(index, buffers, group.adapter.parts)
                    arrays += islice(positions, len(group.adapter.lent) - 2)
                    cache = self._caches[index]()
                    attributes = {} if cache is None else _attribute(cache, "__dict__")
                    for name, array in zip(group.adapter.lent, arrays, strict=True):
                        attributes.setdefault(name, array)
                    attributes.pop(_NAME, None)
            self.groups = []
            _loans.discard(self)
            if not _loans:
                patcher.request(_NAME, {})
        # Stock's buffers are evaluated with the logits, and so can be handed to another thread.
        with suppress(RuntimeError, ValueError):
            mx.async_eval([group.buffers for group in flushed])

    def _unpacked(self, index: int, buffers: Iterator[mx.array], parts: int) -> list[Any]:
        """Take one cache's keys and values. Quantized ones go back in their own containers."""
        if (packing := self._packings[index]) is None:
            return [next(buffers), next(buffers)]
        made = [list(islice(buffers, parts)) for _ in packing]
        return (
            list(packing) if self.held else [kind(m) for kind, m in zip(packing, made, strict=True)]
        )


def borrow(caches: Sequence[Any], rows: int) -> tuple[Loan, list[dict[str, Any]]]:
    """Give the loan of exactly these caches, new if need be, and each one's attributes."""
    dictionaries = _dictionaries(caches)
    if caches and (loan := dictionaries[0].get(_NAME)) and loan.covers(caches, dictionaries, rows):
        return loan, dictionaries
    for loan in {each.get(_NAME) for each in dictionaries}:
        if loan:
            loan.give_back()
    # A new loan counts the references to these.
    del dictionaries
    if len(set(map(id, caches))) < len(caches):
        raise Fallback("its list of caches holds one of them twice")
    return Loan(caches, rows), _dictionaries(caches)


def _dictionaries(caches: Sequence[Any]) -> list[dict[str, Any]]:
    return list(map(_attribute, caches, repeat("__dict__")))


def give_all_back() -> None:
    with _lock:
        for loan in list(_loans):
            loan.give_back()
        patcher.request(_NAME, {})
        filtering.hook(())


def _positions_agree(group: CacheGroup) -> bool:
    """A replay reads one layer's offsets for all. This waits for the device, once for a loan."""
    if len({array.shape for array in group.positions}) != 1:
        return not group.positions
    try:
        # On CUDA each array that the host reads is first moved to other memory.
        values: Any = mx.stack(group.positions).tolist()
    except ValueError:
        raise Fallback("its cache belongs to a transform", lasting=False) from None
    return bool(values == values[:2] * len(group.members))


def _references(holder: Any, key: Any) -> int:
    return sys.getrefcount(holder[key]) + weakref.getweakrefcount(holder[key])


_ALONE = _references([object()], 0)


def _is_held(cache: Any) -> bool:
    """Say whether anything but the cache refers to its attributes, or to one of its arrays."""
    holder = [vars(cache)]
    if _references(holder, 0) > _ALONE + 1:
        return True
    for name in ROLES[type(cache)].lent:
        if holder[0][name] is not None and _references(holder[0], name) > _ALONE:
            return True
        parts = holder[0][name] if isinstance(holder[0][name], list | tuple) else ()
        if any(_references(parts, index) > _ALONE for index in range(len(parts))):
            return True
    return False


@memoized
def _hooks(*adapters: Adapter) -> Hooks:
    def returning(names: frozenset[str]) -> Any:
        def make(own: Any) -> Any:
            def hook(cache: Any, name: str, *value: Any) -> Any:
                if name in names and (loan := _attribute(cache, "__dict__").get(_NAME)):
                    loan.give_back()
                return own(cache, name, *value)

            return hook

        return make

    return {
        (adapter.kind, method): returning((_REVEALING | {*adapter.lent}) - ignored)
        for adapter in adapters
        # `isinstance` may ask for the class.
        for method, ignored in (
            ("__getattribute__", {"__class__"}),
            ("__setattr__", set()),
            ("__delattr__", set()),
        )
    }
