"""Decides which of our hooks are in place: `patch`, `unpatch`, and the counting of calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from autotune.dispatch import dispatcher
from autotune.patching import call_hooks
from autotune.patching.patcher import patcher

T = TypeVar("T")

# The patcher's name for the hooks that send single calls to their winners.
PER_CALL = "calls"
# Each is told at every refresh whether anything is patched, and asks for hooks of its own.
extensions: list[Callable[[bool], None]] = []


@dataclass(slots=True)
class _Demand:
    """Who wants MLX patched: the program itself, and so many counters, of which some record."""

    patched: bool = False
    counters: int = 0
    recorders: int = 0


demand = _Demand()


def refresh() -> None:
    """Hook what should be hooked now, and nothing else."""
    with dispatcher.lock:
        active = demand.patched or demand.counters > 0
        patcher.request(PER_CALL, call_hooks.for_calls() if active else {})
        patcher.request("exports", call_hooks.for_exports() if active else {})
        for extension in extensions:
            extension(active)


dispatcher.listeners.append(refresh)


def set_patched(patched: bool) -> None:
    demand.patched = patched
    refresh()


def patch() -> None:
    """Route MLX's operations and linear layers through the winners, in the whole process.

    Only operations that have a winner on this device are replaced. `reload()` decides afresh.
    """
    set_patched(True)


def unpatch() -> None:
    """Give MLX its own functions back. Functions that are already compiled keep their choice."""
    set_patched(False)


def unhooked(work: Callable[[], T]) -> T:
    """Run `work` with MLX's own functions back, on all threads. That takes microseconds."""
    return patcher.call(work, PER_CALL)


def add_counters(change: int, recording: bool) -> None:
    """Add or remove a counter. While there is one, every call is counted, winner or not."""
    with dispatcher.lock:
        demand.counters += change
        demand.recorders += change * recording
        dispatcher.counting, dispatcher.recording = demand.counters > 0, demand.recorders > 0
        dispatcher.forget_routes()
        refresh()


@contextmanager
def counting(recording: bool = True) -> Iterator[None]:
    """Count every call in this block, and for a `recording` the problems of every model step."""
    add_counters(1, recording)
    try:
        yield
    finally:
        add_counters(-1, recording)
