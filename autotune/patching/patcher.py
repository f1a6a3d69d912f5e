"""Replaces attributes of MLX and of front ends, and can always put them back.

No other module sets such an attribute. Each asks for a named set of hooks, and the patcher works
out what every place should hold.
"""

import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")
Function = Callable[..., Any]
# A module or a class, and the name of one of its attributes.
Place = tuple[Any, str]
# Makes the hook for a place from the function that is there. It may give that function back.
Maker = Callable[[Any], Any]
Hooks = Mapping[Place, Maker]

_ABSENT: Any = object()


def is_native(function: object) -> bool:
    """Say whether this is a function of MLX's core, and not a wrapper that a program has made."""
    return type(function).__module__ == "nanobind"


def bracket(change: Callable[[], object], work: Callable[[], T], undo: Callable[[], object]) -> T:
    """Run `work` between `change` and `undo`, which must be safe to call twice.

    A `with` statement would skip `undo` if Ctrl-C came while it was entered or left.
    """
    try:
        try:
            change()
            return work()
        finally:
            undo()
    finally:
        undo()


@dataclass(slots=True)
class _Slot:
    """One place that is hooked.

    Attributes:
        own: What its owner held, or `_ABSENT` if the attribute was inherited.
        stacks: What it holds under each sequence of requests.
    """

    own: Any
    stacks: dict[tuple[str, ...], Any] = field(default_factory=dict)


class Patcher:
    """There is one in a process, `patcher`."""

    def __init__(self) -> None:
        self._requests: dict[str, Hooks] = {}
        self._slots: dict[Place, _Slot] = {}
        # By a token for each `call` in progress: what it hides, and the names of what it adds.
        self._calls: dict[object, tuple[str, Mapping[str, Hooks]]] = {}
        self._new_lock()
        # A thread that holds the lock during a fork is not there to release it in the child.
        os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.RLock()

    def request(self, name: str, hooks: Hooks) -> None:
        """Keep these hooks in place, instead of the last ones of this name."""
        with self._lock:
            self._requests[name] = hooks
            self._apply()

    def call(self, work: Callable[[], T], without: str = "", **added: Hooks) -> T:
        """Run `work` without the hooks of one request, and with some more, on all threads."""
        token = object()

        def change() -> None:
            with self._lock:
                self._calls[token] = without, added
                self._apply()

        def undo() -> None:
            with self._lock:
                if token in self._calls:
                    self._calls[token] = "", {}
                    self._apply()
                    del self._calls[token]

        return bracket(change, work, undo)

    def unhooked(self, owner: Any) -> dict[str, Any]:
        """Give the attributes that a module or a class would have without our hooks."""
        with self._lock:
            found = dict(vars(owner))
            for (holder, name), slot in self._slots.items():
                if holder is owner and any(found.get(name) is h for h in slot.stacks.values()):
                    found[name] = slot.own
                    if slot.own is _ABSENT:
                        del found[name]
            return found

    def _apply(self) -> None:
        requests, hidden = self._requests.copy(), set()
        for without, added in self._calls.values():
            hidden.add(without)
            requests.update(added)
        wanted: dict[Place, tuple[str, ...]] = {}
        for name, hooks in requests.items():
            shown = () if name in hidden else (name,)
            for place in hooks:
                wanted[place] = wanted.get(place, ()) + shown
        for place in wanted.keys() - self._slots.keys():
            own = vars(place[0]).get(place[1], _ABSENT)
            self._slots[place] = _Slot(own, {(): own})
        for place, slot in list(self._slots.items()):
            self._fill(place, slot, wanted.get(place), requests)

    def _fill(
        self, place: Place, slot: _Slot, names: tuple[str, ...] | None, requests: dict[str, Hooks]
    ) -> None:
        """Put the stack of these requests in the place. With None, give the place up."""
        present, stack = vars(place[0]).get(place[1], _ABSENT), names or ()
        if present is not slot.stacks.get(stack, slot):
            # Whoever has wrapped our hook since would lose their own, so that place is left alone.
            if not any(present is ours for ours in slot.stacks.values()):
                return
            if stack not in slot.stacks:
                hook = getattr(*place) if slot.own is _ABSENT else slot.own
                for name in stack:
                    hook = requests[name][place](hook)
                slot.stacks[stack] = hook
            if (hook := slot.stacks[stack]) is _ABSENT:
                delattr(*place)
            else:
                setattr(*place, hook)
        if names is None:
            del self._slots[place]


patcher = Patcher()
