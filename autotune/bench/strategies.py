"""The ways to run one model, and the switch between them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from autotune.lm.model_hook import forced
from autotune.patching import hooks
from autotune.results import Strategy

# Each way's name in JSON, and in the table.
TITLES = {"stock": "stock", "tuned": "patch()", "calls": "tuned calls", "fused": "replay"}
# The ways that a verdict chooses among. Plain `patch()` takes whichever it chose.
RACED = {"stock": Strategy.STOCK, "calls": Strategy.TUNED, "fused": Strategy.REPLAY}


def choose(fuse: bool) -> list[str]:
    return list(TITLES) if fuse else ["stock", "tuned"]


def title(way: Strategy) -> str:
    return next(TITLES[name] for name, raced in RACED.items() if raced is way)


@contextmanager
def running(model: Any, way: str) -> Iterator[None]:
    if way == "stock":
        yield
        return
    hooks.patch()
    try:
        with forced(model, RACED[way]) if way in RACED else nullcontext():
            yield
    finally:
        hooks.unpatch()
