"""Runs a function whose recursion in C++ could overflow the caller's stack."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

# Only the pages that are touched take memory. It holds a walk of some eight million operations.
_BYTES = 2**30

# The size of new threads' stacks is one setting for the whole process.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def call(work: Callable[[], T]) -> T | None:
    """Run `work` on a thread with a large stack. Return None if there is no memory or thread."""
    results: list[T] = []

    def run() -> None:
        with suppress(MemoryError):
            results.append(work())

    thread = threading.Thread(target=run, name="mlx-autotune")
    with _lock:
        usual = threading.stack_size(_BYTES)
        try:
            thread.start()
        except RuntimeError:
            return None
        finally:
            threading.stack_size(usual)
    thread.join()
    return results[0] if results else None
