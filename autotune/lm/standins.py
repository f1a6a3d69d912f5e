"""The caches that a model's code sees while it is captured.

Their offsets are arrays and they hand out whole buffers, so that one graph serves many steps. A
write, a mask and an offset are each one node, which the passes of `lm` can find.
"""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from itertools import islice
from typing import Any

import mlx.core as mx
import numpy as np

from autotune.compiler.capture import composite
from autotune.errors import Fallback
from autotune.lm.adapters import Adapter, Move
from autotune.lm.caches import KEYS, GroupLayout, Layout, others_of, scalars, set_state, state_of

WRITE, MASK, OFFSET = "cache_write", "cache_mask", "cache_offset"
USES_CACHE = "it uses its cache's"
_UNUSUAL = "it does not add each token to each cache exactly once"
# The places of `caches.scalars`. Attention's bounds come first, and then those of a page.
_LENGTH, _OLDEST, _FIRST, _KEPT, _OFFSET, _CAPACITY, _SCALARS = range(1, 8)
_making_masks = ContextVar("making_masks", default=False)


def making_masks(own: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a maker of masks so that stand-ins give it some number for their offset.

    A stand-in's mask is right at any offset, whichever form of it is asked for.
    """

    def hook(*arguments: Any, **keywords: Any) -> Any:
        token = _making_masks.set(True)
        try:
            return own(*arguments, **keywords)
        finally:
            _making_masks.reset(token)

    return hook


def _on_the_device(given: list[mx.array], tokens: int) -> mx.array:
    """Give the scalars, then each token's slot, and then each one's position, as one array.

    It is one launch for all layers, which would otherwise each read from the host's memory.
    """
    factors = np.eye(_SCALARS, _SCALARS + 2 * tokens, dtype=np.int32)
    factors[[_FIRST, _KEPT], _SCALARS:-tokens] = factors[_LENGTH, -tokens:] = 1
    constants = mx.array([0] * _SCALARS + [*range(tokens), *range(-tokens, 0)])
    return sum((mx.array(f) * s for f, s in zip(factors, given, strict=True)), constants)


def window_within(window: int, capacity: int) -> int:
    """A window that hides no slot is none, which is 0."""
    return window if window < capacity else 0


def visible(
    numbers: mx.array, bounds: mx.array, capacity: int, window: int, ring: bool
) -> mx.array:
    """Say which slots each token attends to, in the shape that the real cache's mask has."""
    position, own = mx.arange(capacity), numbers[(numbers.size + _SCALARS) // 2 :, None]
    if ring:
        # The capacity is read from the array, since MLX compiles a kernel for each new constant.
        oldest, slots = (numbers[place : place + 1] for place in (_OLDEST, _CAPACITY))
        position = (position + slots - oldest) % slots
    seen = position <= own
    if bounds.ndim > 1:
        seen &= position >= bounds[:, :1, None, None]
    return seen & (position > own - window) if window_within(window, capacity) else seen


def mask_of(adapter: Adapter, move: Move, tokens: int, padding: Any, window: int) -> mx.array:
    """Give the mask that a stand-in hands out for this move, without its spare slots."""
    numbers = _on_the_device(scalars(move, move.row, 0), tokens)
    bounds = (padding + move.shift)[:, None] if adapter.batched else numbers
    return visible(numbers, bounds, move.capacity, window, adapter.ring)[..., : move.length]


def _put(buffer: mx.array, rows: mx.array, slots: mx.array, **bounds: mx.array) -> mx.array:
    # One launch. `mx.slice_update` takes a second to read a start that is on the device.
    return mx.put_along_axis(buffer, slots, rows, axis=2)


_mask = composite(MASK, visible)
_write = composite(WRITE, _put, "buffer", "rows", "slots")
_offset = composite(OFFSET, lambda offset, added: offset + added if added else offset)


class Shared:
    """What the layers of a group have in common, worked out once for all of them.

    Attributes:
        bounds: [start, length, oldest] of the keys held after the step, or those of each sequence.
        page_bounds: The same, with the page's first slot and its kept rows.
        offsets: Those before the step and after it.
        terse: Whether the model is given None or "causal" for a mask, as by the real cache.
    """

    def __init__(
        self, layout: GroupLayout, tokens: int, arrays: Iterator[mx.array], offset: int | None
    ) -> None:
        """With an `offset`, the model is given that number, as it is by a real cache."""
        self.adapter, self.tokens = layout.adapter, tokens
        self.settings = dict(zip(self.adapter.settings, layout.settings, strict=True))
        self.numbers = numbers = _on_the_device(list(islice(arrays, _SCALARS)), tokens)
        batched = self.adapter.batched
        # A view, where an index would launch a gather.
        own = next(arrays) if batched else numbers[_OFFSET : _OFFSET + 1].squeeze()
        self.padding = next(arrays) if batched else None
        self.offsets: list[Any] = [_offset(own, added) for added in (0, tokens)]
        if offset is not None and not batched:
            self.offsets = [offset, offset + tokens]
        self.slots = numbers[_SCALARS:-tokens].reshape(1, 1, -1, 1)
        self.bounds, self.page_bounds = (self._padded(numbers[:end]) for end in (_FIRST, _OFFSET))
        self.capacity = 0
        self.masks: dict[int, mx.array] = {}
        self.terse = False

    def _padded(self, bounds: mx.array) -> mx.array:
        if self.padding is None:
            return bounds
        return self.padding[:, None] * mx.array([1] + [0] * (bounds.size - 1)) + bounds

    def mask(self, window: int) -> mx.array:
        if window not in self.masks:
            named = {"capacity": self.capacity, "window": window, "ring": self.adapter.ring}
            self.masks[window] = _mask(numbers=self.numbers, bounds=self.bounds, **named)
        return self.masks[window].__copy__()

    def positions(self) -> list[mx.array]:
        """Give a batch's offsets and left paddings after the step."""
        if self.padding is None:
            return []
        return [self.offsets[1], self.page_bounds[:, 0] if self.adapter.ring else self.padding]


class StandIn:
    """One layer's keys and values. Whatever else a model asks of it raises, and so falls back."""

    __slots__ = ("handed", "keys", "own_offsets", "shared", "values", "written")

    def __init__(self, shared: Shared, arrays: Iterator[mx.array]) -> None:
        self.shared, self.written = shared, False
        # The keys that the model was given, and the one array of offsets that a real cache has.
        self.handed: list[Any] = []
        in_place = shared.adapter.batched and shared.adapter.front.offsets_in_place
        self.own_offsets = _copied(shared.offsets[0]) if in_place else None
        parts = shared.adapter.parts
        self.keys: Any = next(arrays) if parts == 1 else tuple(islice(arrays, parts))
        self.values: Any = next(arrays) if parts == 1 else tuple(islice(arrays, parts))
        shared.capacity = self.buffers()[0].shape[2]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.shared.adapter.kind

    def __getattr__(self, name: str) -> Any:
        if name in self.shared.settings:
            return self.shared.settings[name]
        if name == "left_padding" and self.shared.adapter.batched and not self.written:
            return _copied(self.shared.padding)
        if hasattr(self.shared.adapter.kind, name) or name in self.shared.adapter.attributes:
            raise Fallback(f"{USES_CACHE} {name}, which replay does not provide")
        raise AttributeError(name)

    @property
    def offset(self) -> Any:
        if self.own_offsets is not None:
            return self.own_offsets
        offset = self.shared.offsets[self.written]
        if _making_masks.get() and getattr(offset, "shape", None) == ():
            # A rehearsal has another capacity, and so shows if this number reaches the graph.
            return self.shared.capacity
        # A handle of its own, since the model may add to it in place as it would to an integer.
        return _copied(offset)

    def buffers(self) -> list[mx.array]:
        if self.shared.adapter.parts == 1:
            return [self.keys, self.values]
        return [*self.keys, *self.values]

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, Any]:
        if self.written or not keys.shape[2] == values.shape[2] == self.shared.tokens:
            raise Fallback(_UNUSUAL)
        self.keys, self.values = self._added(self.keys, keys), self._added(self.values, values)
        self.written = True
        if self.own_offsets is not None:
            self.own_offsets[...] = self.shared.offsets[1]
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[Any, Any]:
        if not self.written:
            raise Fallback("it reads a cache before adding to it")
        self.handed.append(_copied(self.keys))
        return self.handed[-1], _copied(self.values)

    def make_mask(
        self, N: int, return_array: bool = False, window_size: int | None = None
    ) -> mx.array | str | None:
        if self.written or self.shared.tokens != N:
            raise Fallback("it asks for the mask of another step")
        if self.shared.terse and window_size is None and (N == 1 or not return_array):
            return None if N == 1 else "causal"
        return self.shared.mask(window_size or self.shared.settings.get("max_size", 0))

    def _added(self, held: Any, rows: mx.array) -> Any:
        if self.shared.adapter.parts == 1:
            return self._written(held, rows)
        return tuple(map(self._written, held, mx.quantize(rows, **self.shared.settings)))

    def _written(self, buffer: mx.array, rows: mx.array) -> mx.array:
        if rows.shape[:2] != buffer.shape[:2] or rows.shape[3] != buffer.shape[3]:
            raise Fallback("its tokens do not fit its cache", lasting=False)
        if not rows.size:
            return buffer
        group = self.shared
        written: mx.array = _write(
            buffer, rows, group.slots, bounds=group.bounds, page_bounds=group.page_bounds
        )
        return written


def _copied(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_copied, value))
    return value.__copy__() if isinstance(value, mx.array) else value


class StandIns:
    """A list of caches made of the arrays of `Caches.inputs`.

    Attributes:
        entries: The list.
        kept: After `outputs`, whether each array of a state was changed in place.
    """

    def __init__(
        self,
        layout: Layout,
        tokens: int,
        arrays: Iterator[mx.array],
        offsets: Sequence[int] | None = None,
        terse: bool = False,
    ) -> None:
        self._groups: list[tuple[Shared, list[StandIn]]] = []
        layers: dict[int, StandIn] = {}
        for index, group in enumerate(layout.groups):
            shared = Shared(group, tokens, arrays, offsets[index] if offsets else None)
            shared.terse = terse and not (group.adapter.batched or group.adapter.ring)
            layers |= (members := {member: StandIn(shared, arrays) for member in group.members})
            self._groups.append((shared, list(members.values())))
        self._states: list[Any] = []
        with_keys = map(layers.get, range(len(layers)))
        states = zip(layout.states, layout.notes, strict=True)

        def at(place: Any) -> Any:
            if isinstance(place, tuple):
                return place[0](*map(at, place[1:]))
            if place is None or place == KEYS:
                return place and next(with_keys)
            # A state-space cache has no counters on the host, so its own class will do.
            (forms, notes), cache = next(states), place(0)
            vars(cache).update(notes)
            set_state(cache, [form and next(arrays) for form in forms])
            self._states.append(cache)
            return cache

        self.entries = list(map(at, layout.places))
        self._before, self._forms = self._state_arrays(), self._state_forms()
        self._listed = self.entries.copy()
        self.kept: list[bool] = []

    def _state_arrays(self) -> list[mx.array]:
        return [a for cache in self._states for a in state_of(cache) if a is not None]

    def _state_forms(self) -> list[Any]:
        held = (a for cache in self._states for a in (others_of(cache), *state_of(cache)))
        return [(a.shape, a.dtype) if isinstance(a, mx.array) else a for a in held]

    def mask_for(self, queries: mx.array, keys: Any, mask: Any) -> Any:
        """Spell out a terse mask over a cache's own keys, so that it hides the spare slots too."""
        for shared, layers in self._groups:
            causal = mask == "causal" if isinstance(mask, str) else mask is None
            whole = queries.shape[-2] == shared.tokens and (mask is not None or shared.tokens == 1)
            handed = (each is keys for layer in layers for each in layer.handed)
            if shared.terse and causal and whole and any(handed):
                return shared.mask(0)
        return mask

    def outputs(self) -> list[mx.array]:
        """Give the arrays that `Caches.commit` takes."""
        if self._state_forms() != self._forms or self.entries != self._listed:
            raise Fallback("its state changes shape from step to step", lasting=False)
        arrays = []
        for shared, layers in self._groups:
            if not all(layer.written for layer in layers):
                raise Fallback(_UNUSUAL)
            arrays += shared.positions() + [b for layer in layers for b in layer.buffers()]
        after = self._state_arrays()
        self.kept = [new is old for new, old in zip(after, self._before, strict=True)]
        return arrays + after
