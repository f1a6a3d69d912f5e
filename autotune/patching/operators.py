"""The functions that `patch()` puts in the place of `@`, `mx.matmul` and `mx.addmm`.

The wrappers must assume the right operand's layout, and a wrong guess costs a copy at each call.
A matrix that keeps coming back, such as a LoRA adapter, has its real layout learnt here.
"""

import threading
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from autotune import stock
from autotune.dispatch import matmul_reading as reading
from autotune.dispatch.matmul import tuned_addmm, tuned_matmul
from autotune.dispatch.matmul_routes import UNKNOWN_ARGUMENT, learn, routes
from autotune.patching import layouts

# The threads on which a layer's own code is making a product that its hook has already counted.
passing: set[int] = set()
_thread = threading.get_ident


def operator(a: mx.array, b: Any, /) -> Any:
    if (passing and _thread() in passing) or not isinstance(b, mx.array):
        return stock.matmul_operator(a, b)
    return matmul(a, b)


def matmul(a: Any, b: Any, /, *more: Any, stream: Any = None, **others: Any) -> mx.array:
    if more or others:
        UNKNOWN_ARGUMENT.fallback += 1
        return stock.matmul(a, b, *more, stream=stream, **others)
    view = layouts.of(b) if type(a) is type(b) is mx.array else None
    if view is None:
        return tuned_matmul(a, b, stream=stream)
    outputs = _with_layout(a, b, None, view, stream)
    return outputs[0] if outputs else stock.matmul(a, b, stream=stream)


def addmm(
    c: Any,
    a: Any,
    b: Any,
    /,
    alpha: Any = 1.0,
    beta: Any = 1.0,
    *more: Any,
    stream: Any = None,
    **others: Any,
) -> mx.array:
    if more or others:
        UNKNOWN_ARGUMENT.fallback += 1
    elif not (passing and _thread() in passing):
        unit = type(alpha) is type(beta) is float and alpha == beta == 1
        view = layouts.of(b) if unit and type(a) is type(b) is type(c) is mx.array else None
        if view is None:
            return tuned_addmm(c, a, b, alpha, beta, stream=stream)
        if outputs := _with_layout(a, b, c, view, stream):
            return outputs[0]
    return stock.addmm(c, a, b, alpha, beta, *more, stream=stream, **others)


def _with_layout(
    a: mx.array, b: mx.array, c: mx.array | None, view: bool, stream: Any
) -> Sequence[mx.array] | None:
    key = (a.shape, a.dtype, b.shape, None if c is None else c.ndim, view, "operator")
    if (route := routes.get(key)) is None:
        route = learn(key, a, (b,), c, False, reading.stated, a, b.T if view else b, c, view)
    stored = b.T if view and route.run else b
    return route.call(stream, a, stored) if c is None else route.call(stream, a, stored, c)
