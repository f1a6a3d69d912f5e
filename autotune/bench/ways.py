"""The ways to run one model, and the switch between them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from autotune.patching import hooks

# Each way's name in JSON, and in the table.
TITLES = {"stock": "stock", "tuned": "patch()", "calls": "tuned calls", "fused": "replay"}


def choose(fuse: bool) -> list[str]:
    """Stock and what `patch()` gives; with `fuse`, also the two ways that a verdict can choose."""
    return list(TITLES) if fuse else ["stock", "tuned"]


@contextmanager
def running(model: Any, way: str) -> Iterator[None]:
    if way == "stock":
        yield
        return
    hooks.patch()
    try:
        yield
    finally:
        hooks.unpatch()
