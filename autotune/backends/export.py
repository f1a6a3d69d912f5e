"""A function's graph as plain data, from MLX's exporter. Nothing is evaluated."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import mlx.core as mx

from autotune import stock

Event = dict[str, Any]

# It is not held during an export, which may wait for one on another thread.
_lock = threading.Lock()
_exporters: list[int] = []
_installed = ExitStack()


def _contiguous(array: mx.array, *arguments: Any, **keywords: Any) -> mx.array:
    return mx.stop_gradient(array)


def _cuda_kernel(**settings: Any) -> list[mx.array]:
    outputs = map(mx.zeros, settings["output_shapes"], settings["output_dtypes"])
    return list(mx.depends(list(outputs), list(settings["inputs"])))


def _attention(q: mx.array, k: mx.array, v: mx.array, **settings: Any) -> mx.array:
    arrays = [value for value in settings.values() if isinstance(value, mx.array)]
    return mx.depends(mx.zeros((*q.shape[:-1], v.shape[-1]), q.dtype), [q, k, v, *arrays])


# For what MLX cannot export, on some device at least. Each reads the same arrays.
_STAND_INS = (
    (mx, "contiguous", _contiguous),
    (mx.fast, "precompiled_cuda_kernel", _cuda_kernel),
    (stock, "attention", _attention),
)


def events(function: Callable[..., Sequence[mx.array]], inputs: Sequence[mx.array]) -> list[Event]:
    """The function's inputs, outputs, constants and primitives, each under its "type"."""
    found: list[Event] = []
    stream(found.append, function, inputs)
    return found


def stream(
    take: Callable[[Event], None],
    function: Callable[..., Sequence[mx.array]],
    inputs: Sequence[mx.array],
) -> None:
    """Each of `events` as it comes. To keep a whole step's costs as much as to make them."""
    with _lock:
        if not _exporters:
            for owner, name, stand_in in _STAND_INS:
                own = getattr(owner, name)
                _installed.callback(setattr, owner, name, own)
                setattr(owner, name, partial(_either, stand_in, own))
        _exporters.append(threading.get_ident())
    try:
        stock.export_function(take, function, *inputs)
    finally:
        with _lock:
            _exporters.remove(threading.get_ident())
            if not _exporters:
                _installed.close()


def _either(stand_in: Callable[..., Any], own: Callable[..., Any], /, *a: Any, **k: Any) -> Any:
    return (stand_in if threading.get_ident() in _exporters else own)(*a, **k)
