"""Notices any change to a model, since a trace has its weights, settings and code frozen in."""

import gc
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import is_dataclass
from functools import wraps
from operator import is_, itemgetter
from typing import Any
from weakref import finalize

import mlx.core as mx

from autotune.lm import provenance
from autotune.lm.refusal import Refusal

CHANGES_ITSELF = "it changes its own attributes in a step, which a replay would skip"
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
# These give an array new values while it stays the same object.
IN_PLACE = ("__setitem__", *(f"__i{name}__" for name in _OPERATORS.split()))
STORES = ("__setattr__", "__setitem__")
# A store that goes round both, as one into `vars(layer)` does, is found within this many steps.
_GLANCES = 64
_PLAIN = (bool, int, float, str, set, type, type(None))
_SEQUENCES, _CONTAINERS = (list, tuple), (dict, list, tuple)

# The ids of each watch's arrays. A write to one of them empties the set.
_watched: dict[int, set[int]] = {}
# Replaced by a new object at every store to any module.
_epoch = [object()]
_frozen = ContextVar("frozen", default=False)


def is_watching() -> bool:
    return bool(_watched)


def noting_writes(own: Callable[..., Any]) -> Callable[..., Any]:
    """In place of one of the `IN_PLACE` methods of `mx.array`."""

    @wraps(own)
    def hook(array: mx.array, *arguments: Any) -> Any:
        for ids in tuple(_watched.values()):
            if id(array) in ids:
                if _frozen.get():
                    raise Refusal(CHANGES_ITSELF)
                ids.clear()
        return own(array, *arguments)

    return hook


def noting_stores(own: Callable[..., None]) -> Callable[..., None]:
    """In place of one of the `STORES` methods of `nn.Module`."""

    @wraps(own)
    def hook(module: Any, name: Any, value: Any) -> None:
        own(module, name, value)
        _epoch[0] = object()

    return hook


class Watch:
    """All that a model holds, as it was. It does not keep the model itself alive.

    That is thousands of references, so the collector lists them and `==` on lists compares them,
    both in C. Even so it would cost 5% of a replayed step, which therefore takes only a `glance`.

    Attributes:
        modules: Those below the model.
        spaces: The classes and Python modules that hold their code.
    """

    def __init__(self, model: Any, cache_kinds: Iterable[type]) -> None:
        from mlx.nn import Module

        found = _reachable(model)
        self._holders = [value for value in found if isinstance(value, (dict, list))]
        self.arrays = [value for value in found if isinstance(value, mx.array)]
        self.weight_bytes = sum(array.nbytes for array in self.arrays)
        self.modules = [value for value in self._holders if isinstance(value, Module)]
        self._held = gc.get_referents(model, *self._holders)
        # Two layers with no weights are equal dictionaries, so for these `==` is not enough.
        own = {id(vars(module)) for module in (model, *self.modules)}
        others = [(i, v) for i, v in enumerate(self._held) if type(v) not in _PLAIN]
        alike = [i for i, v in others if id(v) not in own and _may_have_an_equal(v)]
        self._alike = itemgetter(0, 0, *alike)
        self._same = self._alike(self._held)
        # No hook sees a store to a list or a plain dictionary.
        self._plain = [h for h in self._holders if not isinstance(h, Module) and id(h) not in own]
        self._plain_held = gc.get_referents(*self._plain)
        self._size = self._entries(model)
        self._epoch, self._glances = _epoch[0], 0

        self.spaces = provenance.namespaces({type(model), *map(type, self.modules), *cache_kinds})
        # A class shows only a proxy of its dictionary.
        self._dictionaries: list[Any] = [
            space if isinstance(space, dict) else gc.get_referents(space)[0]
            for space in self.spaces.values()
        ]
        self._note_code()

        self._ids = _watched[id(self)] = {0, *map(id, self.arrays)}
        finalize(self, _watched.pop, id(self), None)

    def _note_code(self) -> None:
        self._code = gc.get_referents(*self._dictionaries)
        self._copies = [dict(space) for space in self._dictionaries]

    def holds(self, model: Any) -> bool:
        """Whether nothing has changed."""
        epoch = _epoch[0]
        if holds := self._same_data(model) and self._same_code():
            self._epoch, self._glances = epoch, 0
        return holds

    def glance(self, model: Any) -> bool:
        """`holds`, relying on the hooks to tell of any store to a module."""
        self._glances += 1
        if self._epoch is not _epoch[0] or self._glances >= _GLANCES:
            return self.holds(model)
        return (
            bool(self._ids)
            and self._entries(model) == self._size
            and all(map(is_, gc.get_referents(*self._plain), self._plain_held))
            and self._same_code()
        )

    def _entries(self, model: Any) -> int:
        return sum(map(len, self._holders), len(model))

    def _same_data(self, model: Any) -> bool:
        held = gc.get_referents(model, *self._holders)
        return (
            bool(self._ids)
            and _equal(held, self._held)
            and all(map(is_, self._alike(held), self._same))
        )

    def _same_code(self) -> bool:
        if _equal(gc.get_referents(*self._dictionaries), self._code):
            return True
        for now, then in zip(self._dictionaries, self._copies, strict=True):
            for name in now.keys() | then.keys():
                if not _same_function(now.get(name), then.get(name)):
                    return False
        self._note_code()
        return True

    @contextmanager
    def frozen(self, model: Any) -> Iterator[None]:
        """For tracing. Undoes whatever the body stores in the model, which may be a placeholder.

        Only a weight that gives way to one like it is let through, for `settling` to judge.
        """
        before, token = _Contents([model, *self._holders]), _frozen.set(True)
        try:
            yield
        finally:
            _frozen.reset(token)
            if changed := not self._same_data(model):
                changed = before.replaced_arrays() is None
                before.restore()
        if changed:
            raise Refusal(CHANGES_ITSELF)

    @contextmanager
    def settling(self, model: Any) -> Iterator[None]:
        """For the model's own step. Some store a weight anew each time, clipped as it was before.

        If no value has changed, the old arrays are put back, so that the watch still holds.
        """
        before = _Contents([model, *self._holders])
        yield
        if not self._same_data(model):
            pairs = before.replaced_arrays()
            if pairs is not None and all(mx.array_equal(*pair) for pair in pairs):
                before.restore()


class _Contents:
    """What some dictionaries and lists held."""

    def __init__(self, holders: list[Any]) -> None:
        self._pairs = [(holder, holder.copy()) for holder in holders]

    def replaced_arrays(self) -> list[tuple[mx.array, mx.array]] | None:
        """Each old array with the like one in its place, or None after any other change."""
        found = []
        for now, then in self._pairs:
            if len(now) != len(then) or (isinstance(now, dict) and now.keys() != then.keys()):
                return None
            names = then if isinstance(then, dict) else range(len(then))
            found += [(then[name], now[name]) for name in names if then[name] is not now[name]]
        return found if all(_are_alike(*pair) for pair in found) else None

    def restore(self) -> None:
        for now, then in self._pairs:
            if isinstance(now, dict):
                for name in now.keys() - then.keys():
                    del now[name]
                dict.update(now, then)
            else:
                now[:] = then


def _are_alike(old: Any, new: Any) -> bool:
    arrays = isinstance(old, mx.array) and isinstance(new, mx.array)
    return arrays and (old.shape, old.dtype) == (new.shape, new.dtype)


def _reachable(model: Any) -> list[Any]:
    """All that the model holds, each once, but for plain values."""
    found, seen = [model], {id(model)}
    for value in found:
        if isinstance(value, dict):
            inside = [*value.values(), getattr(value, "__dict__", None)]
        elif isinstance(value, _SEQUENCES):
            inside = [*value]
        elif type(value) is not mx.array and is_dataclass(value):
            inside = [getattr(value, "__dict__", None)]
        else:
            continue
        for other in inside:
            if not isinstance(other, _PLAIN) and id(other) not in seen:
                seen.add(id(other))
                found.append(other)
    return found[1:]


def _may_have_an_equal(value: Any) -> bool:
    return value.size <= 1 if isinstance(value, mx.array) else isinstance(value, _CONTAINERS)


def _equal(now: list[Any], then: list[Any]) -> bool:
    try:
        return now == then
    except (ValueError, RuntimeError, TypeError):  # Arrays that are not the same object.
        return False


def _same_function(now: Any, then: Any) -> bool:
    """Our own hooks come and go, and change nothing that a trace holds."""
    if now is then or not (callable(now) or callable(then)):
        return True
    ours = "autotune" in (provenance.package(now), provenance.package(then))
    foreign = provenance.is_foreign(now) or provenance.is_foreign(then)
    return not foreign and (ours or inspect.unwrap(now) is inspect.unwrap(then))
