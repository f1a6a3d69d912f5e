"""Pauses Python's garbage collector while a graph is made."""

import gc
from collections.abc import Callable
from typing import TypeVar

from autotune.patching.patcher import bracket

T = TypeVar("T")

# Python itself freezes a few hundred objects. More are the program's, and must stay frozen.
_FEW_FROZEN = 2000


def during(work: Callable[[], T]) -> T:
    """Run `work` with no collection. A graph's nodes would set off a full one, which is slow."""
    return bracket(gc.disable, work, _resume) if gc.isenabled() else work()


def _resume() -> None:
    # Moving the new objects to the oldest generation spares two walks over them all.
    if not gc.isenabled() and gc.get_freeze_count() < _FEW_FROZEN:
        gc.freeze()
        gc.unfreeze()
    gc.enable()
