"""Tells in microseconds that some dictionaries and objects are untouched, where Python allows it.

Comparing all that a large model holds would cost a tenth of a fast step. But CPython gives a
dictionary a new version number at every change (PEP 509), so reading those numbers will do.
Likewise an array's handle points to another descriptor after any change in place. Both are shown
only in memory, and later releases may drop them, so each is first put to a test.
"""

import ctypes
import sys
from collections.abc import Iterator, Sequence
from functools import cache, partial
from types import ModuleType
from typing import Any

import mlx.core as mx
import numpy as np

_WORD = ctypes.sizeof(ctypes.c_size_t)
# An object's header ends with its class. A dictionary's length and its version follow that.
_CLASS, _VERSION = object.__basicsize__ - _WORD, object.__basicsize__ + _WORD
# A class with this flag keeps its instances' dictionaries in the four words before them.
_MANAGED_DICT = 1 << 4
# Enough for the interpreter to specialise the instruction that makes a change.
_REPEATS = 64


class Stamps:
    """Reads the words at some addresses. The caller keeps the objects that hold them alive."""

    def __init__(self, addresses: Sequence[int]) -> None:
        low = min(addresses)
        self._indices = (np.array(addresses, np.intp) - low) // _WORD
        first = np.ctypeslib.as_array((ctypes.c_size_t * 1).from_address(low))
        self._memory = np.lib.stride_tricks.as_strided(first, [int(self._indices.max()) + 1])

    def read(self) -> bytes:
        return self._memory[self._indices].tobytes()


def of_items(holder: Any) -> list[int]:
    """Give the address of a word that changes whenever this container does, if there is one."""
    return [id(holder) + _VERSION] if isinstance(holder, dict) and _versions_work() else []


def of_identity(value: Any) -> list[int]:
    """Give the addresses of an object's class and of its dictionary, if both can be found."""
    kind = type(value)
    if not (_versions_work() and kind.__flags__ & _MANAGED_DICT):
        return []
    if kind not in _offsets:
        before = range(-4 * _WORD, 0, _WORD)
        _offsets[kind] = [at for at in before if _word(id(value) + at) == id(vars(value))]
    found = [id(value) + at for at in _offsets[kind]]
    return [id(value) + _CLASS, *found] if [*map(_word, found)] == [id(vars(value))] else []


def of_array(array: mx.array, copy: mx.array) -> list[int]:
    """Give the address of a word that changes when `array` does, for as long as `copy` lives."""
    return [id(array) + at for at in _descriptor() if _word(id(array) + at) == _word(id(copy) + at)]


@cache
def _descriptor() -> list[int]:
    """Find the word in a handle that a copy shares, and that each change in place replaces."""
    if sys.implementation.name != "cpython":
        return []
    array, copies, seen = mx.zeros(2), [], []
    places = range(object.__basicsize__, mx.array.__basicsize__ - _WORD + 1, _WORD)
    for change in (partial(array.__setitem__, 0), partial(array.__setitem__, ...), array.__iadd__):
        change(1)
        copies.append(array.__copy__())
        seen.append({at: _word(id(array) + at) for at in places})
    return [
        at
        for at in places
        if len({*(words := [each[at] for each in seen])}) == len(seen)
        and words == [_word(id(copy) + at) for copy in copies]
    ][:1]


_offsets: dict[type, list[int]] = {}


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


@cache
def _versions_work() -> bool:
    """Say whether every way of changing a dictionary gives it a new version on this Python."""
    if sys.implementation.name != "cpython" or _word(id(_offsets) + _CLASS) != id(dict):
        return False
    seen = [(id(changed), _word(id(changed) + _VERSION)) for changed in _changes()]
    return len(set(seen)) == len(seen)


def _changes() -> Iterator[Any]:
    """Change dictionaries in every way, and give each one after each change."""
    plain, layer = type("Plain", (), {})(), type("Layer", (dict,), {})()
    module = ModuleType("module")
    assign = compile("global value; value = []", "<probe>", "exec")
    plain.value = layer.value = None
    held = [vars(each) for each in (plain, layer, module)]
    for _ in range(_REPEATS):
        plain.value = []
        layer.value = []
        exec(assign, vars(module))
        layer["value"] = []
        yield from (*held, layer)
        for each in (plain, layer, module):
            object.__setattr__(each, "value", [])
        layer.update(value=[])
        yield from (*held, layer)
