"""Finds what a replay would skip or freeze: a user's hook or subclass, and random numbers."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import mlx.core as mx

from autotune.lm.refusal import Refusal

_LIBRARIES = {"mlx", "mlx_lm", "autotune"}
# What their modules import. A mock is the one hook that the standard library makes.
_IMPORTED = (_LIBRARIES | sys.stdlib_module_names | {"nanobind", "numpy"}) - {"unittest"}
# Most of what a module holds.
_DATA = {bool, int, float, str, set, type(None), mx.array}


def package(value: Any) -> str:
    """The top-level package that holds this function's, class's or object's code."""
    if isinstance(value, partial):
        return package(value.func)
    function = getattr(value, "__func__", None) or getattr(value, "fget", None) or value
    # `functools.wraps` copies a function's module, but not its globals.
    if isinstance(space := getattr(function, "__globals__", None), dict):
        name = space.get("__name__")
    else:
        name = (value if isinstance(value, type) else type(function)).__module__
    return str(name).partition(".")[0]


def is_foreign(value: Any) -> bool:
    """Whether calling this would run code of the user's."""
    if isinstance(value, type) or not (callable(value) or isinstance(value, property)):
        return False
    # One of our hooks may lie over one of theirs.
    return package(value) not in _IMPORTED or is_foreign(getattr(value, "__wrapped__", None))


def namespaces(kinds: Iterable[type]) -> dict[str, Mapping[str, Any]]:
    """Every class and module in which a step of these classes looks its functions up."""
    classes = {base for kind in kinds for base in kind.__mro__ if package(base) != "builtins"}
    names = {base.__module__ for base in classes} | {"mlx.nn", "mlx_lm.models.base"}
    found: dict[str, Mapping[str, Any]] = {f"{c.__module__}.{c.__name__}": vars(c) for c in classes}
    found |= {name: vars(sys.modules[name]) for name in names if name in sys.modules}
    # The functions that those modules import have globals of their own.
    imported = (getattr(v, "__globals__", None) for s in found.values() for v in list(s.values()))
    homes = {space.get("__name__", ""): space for space in imported if isinstance(space, dict)}
    found |= {name: space for name, space in homes.items() if name.startswith("mlx_lm.models.")}
    return found | {"mx": vars(mx), "mx.fast": vars(mx.fast), "mx.array": vars(mx.array)}


def inspect(modules: Sequence[Any], spaces: Mapping[str, Mapping[str, Any]]) -> None:
    """Raises a `Refusal` unless the step is a pure function in MLX's and mlx-lm's own code."""
    for kind in dict.fromkeys(map(type, modules)):
        # A class that is made from another may claim its module.
        held = getattr(sys.modules.get(kind.__module__), kind.__name__, None)
        if package(kind) not in _LIBRARIES or held is not kind:
            name = kind.__name__
            raise Refusal(
                f"{name} is not one of mlx-lm's classes, and a replay would skip its code"
            )
    for module in modules:
        if reason := next(_objections(module), None):
            raise Refusal(reason)
    for home, space in spaces.items():
        for name, value in list(space.items()):
            if is_foreign(value):
                raise Refusal(f"{home}.{name} has a hook, which a replay would skip")


def _plain_contents(value: Any) -> Iterator[Any]:
    """What a list of layers, say, holds besides modules, which are inspected by themselves."""
    if isinstance(value, list | tuple) or type(value) is dict:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _plain_contents(item)
    elif not isinstance(value, dict | mx.array):
        yield value


def _objections(module: Any) -> Iterator[str]:
    kind = type(module)
    for name, value in (vars(module) | module).items():
        if type(value) in _DATA and name != "pipeline_size":
            continue
        if any(map(is_foreign, _plain_contents(value))):
            yield f"a {kind.__name__} has a hook on {name}, which a replay would skip"
        if isinstance(value, mx.distributed.Group) or (name == "pipeline_size" and value > 1):
            yield "it is spread over several devices"
    if kind.__name__.startswith("Dropout") and module.training and module._p_1 != 1:
        yield "it is in training mode, and a replay would freeze its dropout"
