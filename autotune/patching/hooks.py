"""Puts our hooks in the place of MLX's products, and takes them out again."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import mlx.core as mx

from autotune.dispatch import dispatcher
from autotune.dispatch.matmul import tuned_quantized_matmul
from autotune.errors import AutotuneError
from autotune.ops.problem import Problem
from autotune.patching import layers, operators, weight_routes

Model = TypeVar("Model")
Function = Callable[..., Any]
# An attribute of a module or a class.
Place = tuple[Any, str]
# Makes the hook for a place from the function that is there.
Maker = Callable[[Function], Function]

_NEVER_TUNED = ("gather_mm", "gather_qmm", "qqmm", "gather_qqmm", "block_masked_mm", "segmented_mm")
_EXPORTING = "a function is being exported"

_lock = threading.RLock()
# For each place that is hooked: what was there, and the hook.
_installed: dict[Place, tuple[Function, Function]] = {}
_patched = False
_counters = 0


def patch() -> None:
    """Route MLX's products and linear layers through the winners, in the whole process.

    Only operations that have a winner on this device are replaced. `reload()` decides afresh.
    """
    global _patched
    with _lock:
        _patched = True
        refresh()


def unpatch() -> None:
    """Give MLX its own functions back. Functions that are already compiled keep their choice."""
    global _patched
    with _lock:
        _patched = False
        refresh()


def fuse(model: Model) -> Model:
    """`patch()`, for one model. The parameters stay as they are.

    Returns:
        The same model.
    """
    import mlx.nn as nn

    if not isinstance(model, nn.Module):
        raise AutotuneError(f"fuse needs an mlx.nn.Module, not {type(model).__name__}")
    patch()
    return model


@contextmanager
def counting() -> Iterator[None]:
    """Within this, every product is hooked, with or without a winner, so that it is counted."""
    add_counters(1)
    try:
        yield
    finally:
        add_counters(-1)


def add_counters(change: int) -> None:
    """Products are counted while anyone has added a counter, and not taken it away."""
    global _counters
    with _lock:
        _counters += change
        layers.curious = _counters > 0
        weight_routes.forget()
        refresh()


def refresh() -> None:
    """Hook what should be hooked now, and nothing else."""
    with _lock:
        wanted = _wanted() if _patched or _counters else {}
        for place in _installed.keys() - wanted.keys():
            own, hook = _installed[place]
            # Whoever has wrapped our hook since would lose their own.
            if getattr(*place) is hook:
                setattr(*place, own)
                del _installed[place]
        for place in wanted.keys() - _installed.keys():
            own = getattr(*place)
            hook = wanted[place](own)
            _installed[place] = own, hook
            setattr(*place, hook)


dispatcher.listeners.append(refresh)


def _wanted() -> dict[Place, Maker]:
    import mlx.nn as nn

    if _counters:
        # Counting needs no table, and so leaves the device untouched until the first product.
        ops = {"matmul", "addmm", "quantized_matmul"}
    else:
        winners = _winners()
        ops = {problem.op for problem in winners}
    wanted: dict[Place, Maker] = {(mx, "export_function"): _export, (mx, "exporter"): _exporter}
    if "matmul" in ops:
        wanted[mx, "matmul"] = _instead(operators.matmul)
        wanted[mx.array, "__matmul__"] = _instead(operators.operator)
        wanted[nn.Embedding, "as_linear"] = partial(layers.dense, biased=False)
    if "addmm" in ops:
        wanted[mx, "addmm"] = _instead(operators.addmm)
    if ops & {"matmul", "addmm"}:
        wanted[nn.Linear, "__call__"] = partial(layers.dense, biased=True)
    if "quantized_matmul" in ops:
        wanted[mx, "quantized_matmul"] = _instead(tuned_quantized_matmul)
        wanted[nn.QuantizedLinear, "__call__"] = partial(layers.quantized, biased=True)
        wanted[nn.QuantizedEmbedding, "as_linear"] = partial(layers.quantized, biased=False)
    if ops:
        wanted |= {
            (mx, name): partial(_counted, name) for name in _NEVER_TUNED if hasattr(mx, name)
        }
    return wanted


def _winners() -> list[Problem]:
    return [
        c.winner.problem
        for c in dispatcher.current_table().choices.values()
        if c.tuned and c.winner
    ]


def _instead(function: Function) -> Maker:
    return lambda own: function


def _counted(name: str, own: Function) -> Function:
    tally = dispatcher.tally(f"mx.{name} is never tuned")

    def hook(*arguments: Any, **keywords: Any) -> Any:
        tally.fallback += 1
        return own(*arguments, **keywords)

    return hook


def _export(own: Function) -> Function:
    """An exported function must run anywhere, and MLX cannot export a custom rule."""
    return dispatcher.paused(_EXPORTING)(own)


def _exporter(own: Function) -> Function:
    def hook(file: Any, fun: Any, **keywords: Any) -> Any:
        return own(file, _export(fun) if callable(fun) else fun, **keywords)

    return hook
