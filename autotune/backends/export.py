"""A function's graph as plain data, from MLX's exporter. Nothing is evaluated."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import mlx.core as mx

from autotune import stock

Event = dict[str, Any]

_swapping = threading.RLock()


def _contiguous(array: mx.array, *arguments: Any, **keywords: Any) -> mx.array:
    return mx.stop_gradient(array)


def _cuda_kernel(**settings: Any) -> list[mx.array]:
    outputs = map(mx.zeros, settings["output_shapes"], settings["output_dtypes"])
    return list(mx.depends(list(outputs), list(settings["inputs"])))


# MLX exports neither a `Contiguous` nor machine code. These read the same arrays.
_STAND_INS = ((mx, "contiguous", _contiguous), (mx.fast, "precompiled_cuda_kernel", _cuda_kernel))


def events(function: Callable[..., Sequence[mx.array]], inputs: Sequence[mx.array]) -> list[Event]:
    """The function's inputs, outputs, constants and primitives, each under its "type"."""
    found: list[Event] = []
    with _swapping, ExitStack() as stack:
        for owner, name, stand_in in _STAND_INS:
            own = getattr(owner, name)
            stack.callback(setattr, owner, name, own)
            setattr(owner, name, _on_this_thread(stand_in, own))
        stock.export_function(found.append, function, *inputs)
    return found


def _on_this_thread(ours: Callable[..., Any], own: Callable[..., Any]) -> Callable[..., Any]:
    thread = threading.get_ident()
    return lambda *a, **k: (ours if threading.get_ident() == thread else own)(*a, **k)
