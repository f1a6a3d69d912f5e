"""Pauses Python's garbage collector while a model is traced."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Python itself freezes a few hundred objects. More are the program's, and must stay frozen.
_FEW_FROZEN = 2000


@contextmanager
def paused() -> Iterator[None]:
    """A trace makes objects enough to set off a full collection, which takes as long as it does."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            _age()
            gc.enable()


def _age() -> None:
    """Moves the new objects to the oldest generation, which spares two walks over them all."""
    if gc.get_freeze_count() < _FEW_FROZEN:
        gc.freeze()
        gc.unfreeze()
