"""A copy of a model with placeholders for its arrays, on which a step is captured.

So a capture never writes to the user's model, and never evaluates one of its arrays.
"""

from types import MethodType
from typing import Any, NamedTuple

import mlx.core as mx

from autotune.errors import Fallback
from autotune.lm import provenance

CHANGES_ITSELF = "it changes its own attributes in a step, which a replay would skip"
_CONTAINERS = (dict, list, tuple)
_PLAIN = frozenset({bool, int, float, str, set, type(None)})
# A longer container is a vocabulary or a log, and no part of a model.
_LONGEST = 4096


class Slot(NamedTuple):
    """Where a model holds an array."""

    holder: Any
    key: Any
    array: mx.array


def entries(holder: Any) -> dict[Any, Any]:
    """Copy what a dictionary, a list or a tuple holds, by key."""
    return dict.copy(holder) if isinstance(holder, dict) else dict(enumerate(holder))


class Shadow:
    """A model's containers as they were at one moment.

    Attributes:
        held: By the `id` of each container, what it held. A layer is two: itself and its `vars`.
        identified: The `id` of each array that the model knows by that number, as a memo's key.
    """

    def __init__(self, model: Any) -> None:
        from mlx.nn import Module

        self._model, self._layer = model, Module
        self.held: dict[int, dict[Any, Any]] = {}
        self.slots: list[Slot] = []
        self.identified: set[int] = set()
        self._holders = [*self._containers(model)]
        for holder in self._holders:
            if id(holder) not in self.held:
                self.held[id(holder)] = held = entries(holder)
                for key, value in held.items():
                    if (kind := type(value)) is mx.array:
                        self.slots.append(Slot(holder, key, value))
                    elif kind not in _PLAIN:
                        self._holders += self._containers(value)

    @property
    def bytes(self) -> int:
        return sum(slot.array.nbytes for slot in self.slots)

    def outline(self) -> tuple[Any, ...]:
        """Give a value that is equal for two models if their copies could not be told apart.

        It names by `id` whatever a copy would share with its model.
        """
        places = {address: place for place, address in enumerate(self.held)}

        def described(value: Any) -> Any:
            if (kind := type(value)) is mx.array:
                return value.shape, value.dtype
            if kind in _PLAIN:
                return kind, frozenset(value) if kind is set else repr(value)
            if kind is MethodType:
                return id(value.__func__), described(value.__self__)
            parts = self._containers(value)
            return kind, places.get(id(parts[0]), id(value)) if parts else id(value)

        contents = ((*held, *map(described, held.values())) for held in self.held.values())
        return described(self._model), *contents

    def _containers(self, value: Any) -> tuple[Any, ...]:
        """List the containers of a value that is copied. Any other is shared with the model."""
        kind = type(value)
        if kind in _CONTAINERS:
            return (value,) if len(value) <= _LONGEST else ()
        if isinstance(value, self._layer):
            return () if hasattr(kind, "__del__") else (value, vars(value))
        plain = kind.__basicsize__ == _Plain.__basicsize__ and kind.__new__ is object.__new__
        return (vars(value),) if plain and provenance.is_library(kind.__module__) else ()

    def copy(self, arrays: list[mx.array]) -> Any:
        """Make the copy, with these arrays in its slots."""
        self._given = {(id(s.holder), s.key): a for s, a in zip(self.slots, arrays, strict=True)}
        self._ids = {id(s.array): id(a) for s, a in zip(self.slots, arrays, strict=True)}
        self._made: dict[int, Any] = {}
        self._copies: dict[int, tuple[Any, dict[Any, Any]]] = {}
        return self._copied(self._model)

    def _copied(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self._made:
            return self._made[id(value)]
        if kind is MethodType:
            return MethodType(value.__func__, self._copied(value.__self__))
        parts = self._containers(value)
        if not parts or id(parts[0]) not in self.held:
            return value
        if kind is tuple:
            return self._made.setdefault(id(value), tuple(self._filled(value, {}).values()))
        base: Any = list if kind is list else dict if isinstance(value, dict) else object
        self._made[id(value)] = new = base.__new__(kind)
        for part in parts:
            self._filled(part, new if part is value else vars(new))
        return new

    def _filled(self, holder: Any, into: Any) -> dict[Any, Any]:
        held = self.held[id(holder)].copy()
        for key, value in held.items():
            if (kind := type(value)) is mx.array:
                held[key] = self._given[id(holder), key]
            elif kind not in _PLAIN:
                held[key] = self._copied(value)
            elif kind is int and value in self._ids:
                self.identified.add(value)
                held[key] = self._ids[value]
        if type(into) is list:
            into += held.values()
        else:
            dict.update(into, held)
        self._copies[id(holder)] = into, held
        return held

    def arrays(self) -> list[mx.array]:
        """List what is in the copy's slots after a step.

        Raises:
            Fallback: If the step changed anything else in the copy.
        """
        for copy, held in self._copies.values():
            now = entries(copy)
            if now.keys() != held.keys() or not all(map(_is_kept, held.values(), now.values())):
                raise Fallback(CHANGES_ITSELF)
        return [self._copies[id(slot.holder)][0][slot.key] for slot in self.slots]


class _Plain:
    """A class of Python's own, with nothing but a dictionary."""


def _is_kept(before: Any, after: Any) -> bool:
    if before is after:
        return True
    kind = type(before)
    return kind is type(after) and (kind is mx.array or (kind in _PLAIN and before == after))
