"""Tells in microseconds that some dictionaries and objects are untouched, where Python allows it.

Comparing all that a large model holds would cost a third of a fast step. But up to 3.12, CPython
gives a dictionary a new version number at every change (PEP 509), so reading those numbers will do.
Later releases can instead call a watcher at every change, which here adds to one counter.
Likewise an array's handle points to another descriptor after any change in place, and on CUDA its
buffer to other memory once the host has read it. All of these are read from memory, and later
releases may drop them, so each is first put to a test.
"""

import ctypes
import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import count, islice, product
from pathlib import Path
from threading import RLock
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
# These many changes reach each of the dictionaries of `_changes`.
_WAYS = 4
# No less than the size of what MLX keeps for an array.
_DESCRIPTOR_BYTES = 512

# Its number follows its header. It counts the changes to all the dictionaries that are watched.
_change_count = count()
_CHANGE_COUNT = id(_change_count) + object.__basicsize__
# It runs no bytecode, so that no signal or other thread can come in the midst of a change.
_WATCHER = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int)(partial(next, map(bool, _change_count)))
# By each watched dictionary's `id`: how many owners watch it.
_watchers: Counter[int] = Counter()
_lock = RLock()
# Watching ends when Python runs its finalizers at exit, though the program's own code may follow.
_exiting: list[bool] = []
weakref.finalize(_lock, _exiting.append, True)


class Stamps:
    """Reads the words at some addresses. The caller keeps the objects that hold them alive."""

    def __init__(self, addresses: Sequence[int]) -> None:
        low = min(addresses)
        self._indices = (np.array(addresses, np.intp) - low) // _WORD
        first = np.ctypeslib.as_array((ctypes.c_size_t * 1).from_address(low))
        self._memory = np.lib.stride_tricks.as_strided(first, [int(self._indices.max()) + 1])

    def read(self) -> object:
        return object() if _exiting else self._memory[self._indices].tobytes()


def of_items(holder: Any) -> list[int]:
    """Give the address of a word that changes whenever this container does, if there is one.

    That holds only while the container is given to `watch`.
    """
    if not isinstance(holder, dict):
        return []
    return [id(holder) + _VERSION] if _versions_work() else [_CHANGE_COUNT] * _watching_works()


def watch(owner: object, holders: Iterable[Any]) -> None:
    """Keep some containers' stamps up to date, for as long as `owner` lives."""
    if not (_versions_work() or _exiting) and _watching_works():
        _watch(owner, [holder for holder in holders if isinstance(holder, dict)])


def _watch(owner: object, dictionaries: list[dict[Any, Any]]) -> None:
    # None may be freed while it is watched: the watcher could lose an exception that is in flight.
    weakref.finalize(owner, _unwatch, watched := list[dict[Any, Any]]())
    with _lock:
        for each in dictionaries:
            _watchers[id(each)] += 1
            watched.append(each)
            ctypes.pythonapi.PyDict_Watch(_watcher_id(), ctypes.py_object(each))


def _unwatch(dictionaries: list[dict[Any, Any]]) -> None:
    with _lock:
        for each in dictionaries:
            _watchers[id(each)] -= 1
            if not _watchers[id(each)]:
                del _watchers[id(each)]
                ctypes.pythonapi.PyDict_Unwatch(_watcher_id(), ctypes.py_object(each))


@cache
def _watcher_id() -> int:
    return int(ctypes.pythonapi.PyDict_AddWatcher(_WATCHER))


def of_identity(value: Any) -> list[int]:
    """Give the addresses of an object's class and of its dictionary, if both can be found."""
    kind = type(value)
    if not ((_versions_work() or _watching_works()) and kind.__flags__ & _MANAGED_DICT):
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


def of_memory(arrays: Sequence[mx.array]) -> Stamps | None:
    """Watch where some evaluated arrays lie on a CUDA device, if that can be read."""
    if not (path := _path_to_memory()):
        return None
    found = [_followed(id(array), path, _word) for array in arrays]
    return Stamps(found) if found and all(found) else None


def _followed(start: int, path: Sequence[int], read: Callable[[int], int]) -> int:
    """Give the address at the end of a chain of pointers with these offsets, or 0 at a null."""
    for offset in path[:-1]:
        start = start and read(start + offset)
    return start and start + path[-1]


@cache
def _path_to_memory() -> tuple[int, ...]:
    """Find the offsets from a handle, through its descriptor, data and buffer, to its address."""
    # A buffer from MLX's cache may have been moved already, so several sizes are tried.
    mx.eval(probes := [mx.full(3 << bits, 1, mx.uint8) for bits in range(5, 17)])
    found, *tried = probes
    known, words = np.array(found, copy=False).ctypes.data, range(0, _DESCRIPTOR_BYTES, _WORD)
    # Most of these words are no pointers, and this file gives an error where a read would crash.
    with suppress(OSError), Path("/proc/self/mem").open("rb", 0) as memory:

        def read(address: int) -> int:
            with suppress(OSError, OverflowError):
                return int.from_bytes(os.pread(memory.fileno(), _WORD, address), sys.byteorder)
            return 0

        for path in product(_descriptor(), words, words[:2], words[:2]):
            if read(_followed(id(found), path, read)) == known:
                places = [_followed(id(array), path, read) for array in tried]
                before = list(map(read, places))
                moved = [np.array(array, copy=False).ctypes.data for array in tried]
                return path if all(before) and before != moved == list(map(read, places)) else ()
    return ()


_offsets: dict[type, list[int]] = {}


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _has_usual_objects() -> bool:
    return sys.implementation.name == "cpython" and _word(id(_offsets) + _CLASS) == id(dict)


@cache
def _versions_work() -> bool:
    """Say whether every way of changing a dictionary gives it a new version on this Python."""
    if not _has_usual_objects():
        return False
    seen = [(id(changed), _word(id(changed) + _VERSION)) for changed in _changes()]
    return len(set(seen)) == len(seen)


@cache
def _watching_works() -> bool:
    """Say whether every way of changing a watched dictionary adds to the counter on this Python."""
    if not (_has_usual_objects() and hasattr(ctypes.pythonapi, "PyDict_AddWatcher")):
        return False
    changes = _changes()
    try:
        _watch(changes, list(islice(changes, _WAYS)))
    except RuntimeError:  # Python has room for only a few watchers.
        return False
    seen = [_word(_CHANGE_COUNT) for _ in changes]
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
        yield held[0]
        layer.value = []
        yield held[1]
        exec(assign, vars(module))
        yield held[2]
        layer["value"] = []
        yield layer
        for each, attributes in zip((plain, layer, module), held, strict=True):
            object.__setattr__(each, "value", [])
            yield attributes
            object.__setattr__(each, "other", [])
            yield attributes
            object.__delattr__(each, "other")
            yield attributes
        layer.update(value=[])
        yield layer
