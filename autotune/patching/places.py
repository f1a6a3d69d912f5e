"""The attributes of modules and classes that hooks are put in."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import mlx.core as mx

from autotune.dispatch import dispatcher

Function = Callable[..., Any]
# A module or a class, and the name of one of its attributes.
Place = tuple[Any, str]
# Makes the hook for a place from the function that is there. It may give that function back.
Maker = Callable[[Function], Function]


def is_native(function: object) -> bool:
    """Whether this is a function of MLX's core, and not a wrapper that a program has put there."""
    return type(function).__module__ == type(mx.contiguous).__module__ != "builtins"


def counted(reason: str, own: Function) -> Function:
    """`own`, with each call counted as left to MLX."""
    tally = dispatcher.tally(reason)

    @wraps(own)
    def hook(*arguments: Any, **keywords: Any) -> Any:
        tally.fallback += 1
        return own(*arguments, **keywords)

    return hook


def instead_of_native(name: str, make: Maker) -> Maker:
    """`make`, but not where a program has put a function of its own, which a winner would skip."""
    theirs = partial(counted, f"the program has replaced {name} with a function of its own")
    return lambda own: make(own) if is_native(own) else theirs(own)
