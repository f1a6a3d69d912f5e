"""Chooses which of MLX's functions are replaced, and makes the hook for each."""

import sys
from collections.abc import Iterator
from functools import partial, wraps
from typing import Any

import mlx.core as mx

from autotune import stock
from autotune.dispatch import dispatcher
from autotune.dispatch.wrapping import dispatching
from autotune.ops import registry as operations
from autotune.ops.attention import windows
from autotune.patching import layers, samplers
from autotune.patching.patcher import Function, Maker, Place, is_native

_NEVER_TUNED = ("qqmm", "gather_qqmm", "block_masked_mm", "segmented_mm")


def for_calls() -> dict[Place, Maker]:
    """The hooks that route calls: all of them while calls are counted, else those with winners."""
    # Counting needs no table, and so leaves the device untouched until the first product.
    table = None if dispatcher.counting and not stock.TOO_OLD else dispatcher.current_table()
    hooks = {
        place: make
        for ops, place, make in (*_declared(), *_mask_makers(), *layers.hooks(), *samplers.hooks())
        if table is None or table.serves_calls(p for p in table.candidates() if p.op in ops)
    }
    for name in _NEVER_TUNED if hooks else ():
        if hasattr(mx, name):
            hooks[mx, name] = partial(_counted, f"mx.{name} is never tuned")
    if table is None:
        hooks |= {(mx, name): _differentiating for name in ("grad", "value_and_grad", "vjp")}
    return hooks


def for_exports() -> dict[Place, Maker]:
    """The hooks that keep winners out of an export, which must run anywhere and have no rules."""
    return {(mx, "export_function"): _export, (mx, "exporter"): _exporter}


def _declared() -> Iterator[tuple[tuple[str, ...], Place, Maker]]:
    """Each function that an operation declares, if the program has imported its module."""
    for operation in operations.every().values():
        for function in operation.functions:
            path, _, name = function.name.rpartition(".")
            make: Maker = partial(dispatching, layers.learning_layouts(function))
            owner: Any = sys.modules.get(path)
            if path.startswith("mlx.core"):
                owner = mx if path == "mlx.core" else getattr(mx, path.removeprefix("mlx.core."))
            if hasattr(owner, name):
                make = _unless_replaced(function.name, make)
                yield function.ops or operation.ops or (operation.name,), (owner, name), make


def _mask_makers() -> Iterator[tuple[tuple[str, ...], Place, Maker]]:
    """Yield the hooks from which attention learns that a mask is a sliding window."""
    for path, kind, name in windows.PLACES:
        owner = getattr(sys.modules.get(path), kind, None) if kind else sys.modules.get(path)
        if hasattr(owner, name):
            yield ("attention",), (owner, name), windows.noting


def _counted(reason: str, own: Function) -> Function:
    """Wrap `own` so that each call is counted as left to MLX."""
    tally = dispatcher.tally(reason)

    @wraps(own)
    def hook(*arguments: Any, **keywords: Any) -> Any:
        tally.fallback += 1
        return own(*arguments, **keywords)

    return hook


def is_original(name: str, function: Any) -> bool:
    """Say whether this is the library's function of that full name, and not a program's own."""
    if name.startswith("mlx.core."):
        return is_native(function)
    return getattr(function, "__globals__", {}).get("__name__") == name.rpartition(".")[0]


def _unless_replaced(name: str, make: Maker) -> Maker:
    """Use `make`, but not over a program's own function, which a winner would skip."""
    short = name.replace("mlx.core", "mx")
    theirs = partial(_counted, f"the program has replaced {short} with a function of its own")
    return lambda own: make(own) if is_original(name, own) else theirs(own)


def _export(own: Function) -> Function:
    return dispatcher.paused("a function is being exported")(own)


def _exporter(own: Function) -> Function:
    @wraps(own)
    def hook(file: Any, fun: Any, **keywords: Any) -> Any:
        return own(file, _export(fun) if callable(fun) else fun, **keywords)

    return hook


def _differentiating(own: Function) -> Function:
    """Wrap `mx.grad` or one of its kin, so that backward products are counted."""

    @wraps(own)
    def hook(fun: Any, *arguments: Any, **keywords: Any) -> Any:
        return own(_counting_backward(fun) if callable(fun) else fun, *arguments, **keywords)

    return hook


def _counting_backward(forward: Function) -> Function:
    """MLX builds the gradient of its own products out of our sight, so it is counted from them."""

    @wraps(forward)
    def counted(*arguments: Any, **keywords: Any) -> Any:
        if not dispatcher.counting:
            return forward(*arguments, **keywords)
        read = dispatcher.meter()
        result = forward(*arguments, **keywords)
        for problem, calls in read().items():
            reverse = None if isinstance(problem, str) else problem.backward
            # A product with a winner, either way, has a rule that counts its gradient.
            if reverse and not dispatcher.active_table().serves_calls([reverse]):
                dispatcher.tally(reverse).fallback += calls.fallback
        return result

    return counted
