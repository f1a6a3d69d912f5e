"""Takes the arrays out of nested arguments and results, and puts others in their place."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

import mlx.core as mx


def parts(value: Any) -> Any:
    """Give what a container holds, or None for anything else."""
    if isinstance(value, dict):
        return value.values()
    # `mx.random.state` is known by its type's module, since asking for it starts the device.
    if isinstance(value, list | tuple) or type(value).__module__ == mx.random.__name__:
        return value
    if is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in fields(value)]
    return None


def arrays(tree: Any, found: list[mx.array] | None = None) -> list[mx.array]:
    """List a tree's arrays, in order."""
    found = [] if found is None else found
    if isinstance(tree, mx.array):
        found.append(tree)
    else:
        for part in parts(tree) or ():
            arrays(part, found)
    return found


def refilled(tree: Any, values: Iterator[Any], leaf: type = mx.array) -> Any:
    """Copy a tree, with the next of `values` in place of each leaf."""
    if isinstance(tree, leaf):
        return next(values)
    if (held := parts(tree)) is None:
        return tree
    new = [refilled(part, values, leaf) for part in held]
    if isinstance(tree, dict):
        return dict(zip(tree, new, strict=True))
    if isinstance(tree, list | tuple):
        return getattr(type(tree), "_make", type(tree))(new)
    copy = object.__new__(type(tree))
    for field, value in zip(fields(tree), new, strict=True):
        object.__setattr__(copy, field.name, value)
    return copy
