"""Chooses MLX's limits on a command buffer for a command that `run` is about to start.

MLX reads them once, as its device starts, which is before a program loads any model. So only the
command's own words can tell which model it will run.
"""

import os
import warnings
from collections.abc import Sequence
from contextlib import suppress

from autotune.dispatch import table
from autotune.results import LIMITS
from autotune.store import snapshot


def for_command(command: Sequence[str]) -> dict[str, str]:
    """Give the variables to set, if the same limits won for every raced model that it names."""
    # Training was never raced, and its temporary arrays are far larger.
    if "--train" in command or any(name in os.environ for name in LIMITS):
        return {}
    words = {_spelling(w.partition("=")[2] if w.startswith("--") else w) for w in command[1:]}
    # Finding this device's verdicts starts the GPU, which most commands can be spared.
    with suppress(ValueError, OSError, RuntimeError), warnings.catch_warnings(action="ignore"):
        anywhere = snapshot.read_verdicts(table.local_file(), None)
        if any(_spelling(v.given_name) in words and any(dict(v.limits).values()) for v in anywhere):
            named = [v for v in table.load().verdicts if _spelling(v.given_name) in words]
            # One verdict of a model holds its limits, and none of those on a quantized cache does.
            won = {v.model: v.limits for v in sorted(named, key=lambda v: bool(v.limits))}
            agreed = {limits for model, limits in won.items() if "/" not in model}
            if len(agreed) == 1:
                return {name: str(value) for name, value in agreed.pop() if value}
    return {}


def _spelling(name: str) -> str:
    """Spell a folder in one way, however it was reached. A hub name stays as it is."""
    path = os.path.expanduser(name)  # noqa: PTH111 (any word must do, and Path raises at some)
    return os.path.realpath(path) if os.path.isdir(path) else name  # noqa: PTH112
