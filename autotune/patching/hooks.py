"""Puts our hooks in the place of MLX's functions, and takes them out again."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from autotune.dispatch import dispatcher
from autotune.patching import call_hooks
from autotune.patching.places import Function, Maker, Place

# Told at each refresh whether anything is patched, it gives more places to hook.
Extension = Callable[[bool], dict[Place, Maker]]


class Patcher:
    """What is hooked, and who has asked for it. As a context manager it is `suspended`."""

    def __init__(self) -> None:
        self.extensions: list[Extension] = []
        self.patched = False
        self._counters = self._recorders = self._suspensions = 0
        # For each place that is hooked: what was there, and the hook.
        self._installed: dict[Place, tuple[Function, Function]] = {}
        self._per_call: list[tuple[object, str, Function, Function]] = []

    def set_patched(self, patched: bool) -> None:
        with dispatcher.lock:
            self.patched = patched
            self.refresh()

    def add_counters(self, change: int, recording: bool) -> None:
        """Calls are counted while anyone has added a counter, and not taken it away."""
        with dispatcher.lock:
            self._counters += change
            self._recorders += change * recording
            dispatcher.counting, dispatcher.recording = self._counters > 0, self._recorders > 0
            dispatcher.forget_routes()
            self.refresh()

    def refresh(self) -> None:
        """Hook what should be hooked now, and nothing else."""
        with dispatcher.lock:
            active = self.patched or self._counters > 0
            per_call = call_hooks.for_calls() if active else {}
            makers = per_call | (call_hooks.for_exports() if active else {})
            for extension in self.extensions:
                makers |= extension(active)
            if self._suspensions:
                self._resume()
            self._install(makers)
            self._per_call = [(*p, *self._installed[p]) for p in per_call if p in self._installed]
            if self._suspensions:
                self._suspend()

    def _install(self, makers: dict[Place, Maker]) -> None:
        for place, (own, hook) in self._installed.copy().items():
            present = getattr(*place)
            if present is hook and place not in makers:
                setattr(*place, own)
            # Whoever has wrapped our hook since would lose their own, so that place stays ours.
            if getattr(*place) is own:
                del self._installed[place]
        for place in makers.keys() - self._installed.keys():
            own = getattr(*place)
            if (hook := makers[place](own)) is not own:
                self._installed[place] = own, hook
                setattr(*place, hook)

    def __enter__(self) -> None:
        with dispatcher.lock:
            self._suspensions += 1
            if self._suspensions == 1:
                self._suspend()

    def __exit__(self, *error: object) -> None:
        with dispatcher.lock:
            self._suspensions -= 1
            if self._suspensions == 0:
                self._resume()

    def _suspend(self) -> None:
        for owner, name, own, hook in self._per_call:
            if getattr(owner, name) is hook:
                setattr(owner, name, own)

    def _resume(self) -> None:
        for owner, name, own, hook in self._per_call:
            if getattr(owner, name) is own:
                setattr(owner, name, hook)


patcher = Patcher()
refresh = patcher.refresh
dispatcher.listeners.append(refresh)


def patch() -> None:
    """Route MLX's operations and linear layers through the winners, in the whole process.

    Only operations that have a winner on this device are replaced. `reload()` decides afresh.
    """
    patcher.set_patched(True)


def unpatch() -> None:
    """Give MLX its own functions back. Functions that are already compiled keep their choice."""
    patcher.set_patched(False)


def suspended() -> AbstractContextManager[None]:
    """Within this, MLX's own functions are back, on all threads. It takes microseconds."""
    return patcher


@contextmanager
def counting(recording: bool = True) -> Iterator[None]:
    """Within this, every call is hooked, with or without a winner, so that it is counted.

    Args:
        recording: Whether the counts must be exact, so that no model step may be replayed.
    """
    patcher.add_counters(1, recording)
    try:
        yield
    finally:
        patcher.add_counters(-1, recording)
