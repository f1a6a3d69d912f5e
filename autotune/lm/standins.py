"""The caches that a model's code sees while it is traced.

Their offsets are arrays and they hand out whole buffers, so one trace serves many steps.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import mlx.core as mx
import numpy as np

from autotune.lm.caches import STATE, GroupLayout, Layout, containers, set_state, state_of
from autotune.lm.refusal import Refusal

_UNUSUAL = "it does not add each token to each cache exactly once"
# Shift, length and oldest; a page's first slot and its kept rows; the offset; and the row.
_SCALARS = 7


def _on_the_device(scalars: list[mx.array], capacity: int, tokens: int) -> mx.array:
    """The scalars but for the row, the capacity, each token's slot, and each one's position.

    It is one launch for all layers, which would otherwise each read a scalar from the host's
    memory. The capacity is in an array since MLX compiles a kernel for each new scalar constant.
    """
    factors = np.zeros((_SCALARS, _SCALARS + 2 * tokens), np.int32)
    np.fill_diagonal(factors[:-1], 1)
    factors[-1, _SCALARS:-tokens] = factors[1, -tokens:] = 1
    constants = mx.array([0] * (_SCALARS - 1) + [capacity, *range(tokens), *range(-tokens, 0)])
    return sum((mx.array(f) * s for f, s in zip(factors, scalars, strict=True)), constants)


def window_within(window: int, capacity: int) -> int:
    """A window that hides no slot is none, which is 0."""
    return window if window < capacity else 0


class Shared:
    """What the layers of a group have in common, worked out once for all of them.

    Attributes:
        bounds: [start, length, oldest] of the keys held after the step, or those of each sequence.
        page_bounds: The same, with the page's first slot and its kept rows.
        masks: Each mask that was handed out, by the window asked for, which is 0 if there is none.
    """

    def __init__(self, layout: GroupLayout, tokens: int, arrays: Iterator[mx.array]) -> None:
        self.adapter, self.paged, self.tokens = layout.adapter, layout.paged, tokens
        self.settings = dict(zip(self.adapter.settings, layout.settings, strict=True))
        scalars = list(islice(arrays, _SCALARS))
        offset = next(arrays) if self.adapter.batched else None
        self.padding = next(arrays) if self.adapter.batched else None
        self.layers = [StandIn(self, arrays) for _ in range(layout.layers)]
        for layer in self.layers if self.paged else ():
            layer.page = layer.new_page = next(arrays)
        self.capacity: int = self.layers[0].buffers()[0].shape[2]
        numbers = _on_the_device(scalars, self.capacity, tokens)
        # Views, where an index would launch a gather.
        self._oldest, own, self._slots = (numbers[i : i + 1].squeeze() for i in (2, 5, 6))
        self.rows = numbers[_SCALARS:-tokens].reshape(1, 1, -1, 1)
        self._positions = numbers[-tokens:, None]
        self.bounds, self.page_bounds = (self._padded(numbers[:count]) for count in (3, 5))
        self.offset = own if offset is None else offset
        self.later = self.offset + tokens
        self.masks: dict[int, mx.array] = {}

    def _padded(self, bounds: mx.array) -> mx.array:
        if self.padding is None:
            return bounds
        return self.padding[:, None] * mx.array([1] + [0] * (bounds.size - 1)) + bounds

    def mask(self, window: int) -> mx.array:
        """Which slots each token attends to, in the shape that the real cache's mask has."""
        if window not in self.masks:
            position, own = mx.arange(self.capacity), self._positions
            if "max_size" in self.settings:
                position = (position + self._slots - self._oldest) % self._slots
            seen = position <= own
            if self.adapter.batched:
                seen &= position >= self.bounds[:, :1, None, None]
            hides = window_within(window, self.capacity)
            self.masks[window] = seen & (position > own - window) if hides else seen
        return self.masks[window]

    def outputs(self) -> list[mx.array]:
        if not all(layer.written for layer in self.layers):
            raise Refusal(_UNUSUAL)
        arrays = [buffer for layer in self.layers for buffer in layer.buffers()]
        arrays = [layer.new_page for layer in self.layers] if self.paged else arrays
        if self.padding is None:
            return arrays
        bounds = self.page_bounds if self.paged else self.bounds
        return [self.later, bounds[:, 0] if self.settings else self.padding, *arrays]


class StandIn:
    """One layer's keys and values. Whatever else a model asks of it raises, and so is refused.

    With a page, it hands out its buffers unchanged and keeps the `added` keys and values. Only the
    launch that appends those to the page may then read the buffers.
    """

    __slots__ = ("added", "keys", "new_page", "page", "shared", "values", "written")
    added: tuple[mx.array, mx.array]
    page: mx.array
    new_page: mx.array

    def __init__(self, shared: Shared, arrays: Iterator[mx.array]) -> None:
        self.shared, self.written = shared, False
        parts = shared.adapter.parts
        self.keys: Any = next(arrays) if parts == 1 else tuple(islice(arrays, parts))
        self.values: Any = next(arrays) if parts == 1 else tuple(islice(arrays, parts))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.shared.adapter.kind

    def __getattr__(self, name: str) -> int:
        if name in self.shared.settings:
            return self.shared.settings[name]
        if hasattr(self.shared.adapter.kind, name) or name in ("left_padding", "_idx"):
            raise Refusal(f"it uses its cache's {name}, which replay does not provide")
        raise AttributeError(name)

    @property
    def offset(self) -> mx.array:
        # A handle of its own, since the model may add to it in place as it would to an integer.
        return (self.shared.later if self.written else self.shared.offset).__copy__()

    def buffers(self) -> list[mx.array]:
        if self.shared.adapter.parts == 1:
            return [self.keys, self.values]
        return [*self.keys, *self.values]

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, Any]:
        if self.written or not keys.shape[2] == values.shape[2] == self.shared.tokens:
            raise Refusal(_UNUSUAL)
        if self.shared.paged:
            _require_fit(self.keys, keys)
            _require_fit(self.values, values)
            self.added = keys.__copy__(), values.__copy__()
        else:
            self.keys, self.values = self._write(self.keys, keys), self._write(self.values, values)
        self.written = True
        return self.keys, self.values

    def keys_and_values(self) -> tuple[Any, Any]:
        if not self.written:
            raise Refusal("it reads a cache before adding to it")
        return self.keys, self.values

    def make_mask(
        self, N: int, return_array: bool = False, window_size: int | None = None
    ) -> mx.array:
        if self.written or self.shared.tokens != N:
            raise Refusal("it asks for the mask of another step")
        return self.shared.mask(window_size or self.shared.settings.get("max_size", 0))

    def _write(self, held: Any, new: mx.array) -> Any:
        if self.shared.adapter.parts == 1:
            return self._put(held, new)
        return tuple(map(self._put, held, mx.quantize(new, **self.shared.settings)))

    def _put(self, buffer: mx.array, new: mx.array) -> mx.array:
        _require_fit(buffer, new)
        if not new.size:
            return buffer
        # One launch. `mx.slice_update` takes a second to read a start that is on the device.
        return mx.put_along_axis(buffer, self.shared.rows, new, axis=2)


def _require_fit(buffer: mx.array, new: mx.array) -> None:
    if new.shape[:2] != buffer.shape[:2] or new.shape[3] != buffer.shape[3]:
        raise Refusal("its tokens do not fit its cache", lasting=False)


class StandIns:
    """A list of caches made of the arrays of `Caches.inputs`."""

    def __init__(self, layout: Layout, tokens: int, arrays: Iterator[mx.array]) -> None:
        self.groups = [Shared(group, tokens, arrays) for group in layout.groups]
        state_kind, list_kind = containers()
        # A state-space cache has no counters on the host, so its own class will do.
        self.states = [state_kind(0) for _ in layout.states]
        for cache, present in zip(self.states, layout.states, strict=True):
            set_state(cache, present, arrays)
        self._shapes = self._state_shapes()
        waiting: dict[Any, Iterator[Any]] = {i: iter(g.layers) for i, g in enumerate(self.groups)}
        waiting[STATE] = iter(self.states)

        def at(place: Any) -> Any:
            if isinstance(place, tuple):
                return list_kind(*map(at, place))
            return None if place is None else next(waiting[place])

        self.entries = list(map(at, layout.places))

    @property
    def layers(self) -> list[StandIn]:
        return [layer for group in self.groups for layer in group.layers]

    def close(self) -> None:
        """Layers and groups point at each other, which would keep the step's weights alive."""
        for group in self.groups:
            group.layers.clear()

    def _state_arrays(self) -> list[mx.array]:
        return [a for cache in self.states for a in state_of(cache) if a is not None]

    def _state_shapes(self) -> list[Any]:
        return [getattr(a, "shape", a) for cache in self.states for a in state_of(cache)]

    def derived(self) -> list[mx.array]:
        """The positions and masks, which the stand-ins work out for the model."""
        return [a for g in self.groups for a in (g.offset, g.later, g.rows, *g.masks.values())]

    def stored(self) -> list[mx.array]:
        """Whatever holds what the model has given its caches."""
        held = (layer.added if layer.shared.paged else layer.buffers() for layer in self.layers)
        return [array for arrays in held for array in arrays] + self._state_arrays()

    def outputs(self) -> list[mx.array]:
        """The arrays that `Caches.commit` takes."""
        if self._state_shapes() != self._shapes:
            raise Refusal("its state changes shape from step to step")
        return [array for group in self.groups for array in group.outputs()] + self._state_arrays()
