"""The functions that `patch()` puts in the place of `@`, `mx.matmul` and `mx.addmm`.

The wrappers must assume the right operand's layout, and a wrong guess costs a copy at each call.
A matrix that keeps coming back, such as a LoRA adapter, has its real layout learnt here.
"""

from typing import Any

import mlx.core as mx

from autotune import stock
from autotune.dispatch.dispatcher import Route
from autotune.dispatch.matmul import tuned_addmm, tuned_matmul
from autotune.ops.matmul import calls
from autotune.ops.matmul.operands import Operands, Weight
from autotune.patching import layers, layouts, weight_routes


def operator(a: mx.array, b: Any) -> Any:
    return matmul(a, b) if isinstance(b, mx.array) else stock.matmul_operator(a, b)


def matmul(a: Any, b: Any, /, *, stream: Any = None) -> mx.array:
    route = layouts.recurs(b) and _route(a, b, None)
    if not route:
        return tuned_matmul(a, b, stream=stream)
    outputs = route.call(stream, a, _stored(route, b))
    return outputs[0] if outputs else stock.matmul(a, b, stream=stream)


def addmm(
    c: Any, a: Any, b: Any, /, alpha: Any = 1.0, beta: Any = 1.0, *, stream: Any = None
) -> mx.array:
    unit = type(alpha) is type(beta) is float and alpha == beta == 1
    route = unit and isinstance(c, mx.array) and layouts.recurs(b) and _route(a, b, c)
    if not route:
        return tuned_addmm(c, a, b, alpha, beta, stream=stream)
    outputs = route.call(stream, a, _stored(route, b), c)
    return outputs[0] if outputs else stock.addmm(c, a, b, stream=stream)


def _stored(route: Route, b: mx.array) -> mx.array:
    return b.T if route.run and weight_routes.notes(b).transposed else b


def _route(a: Any, b: mx.array, c: mx.array | None) -> Route | None:
    if not isinstance(a, mx.array):
        return None
    key = (id(b), a.shape, a.dtype, None if c is None else (c.shape, c.dtype))
    if route := weight_routes.routes.get(key):
        return route
    era = weight_routes.era

    def exact(values: mx.array, layout: str) -> Route:
        given = Operands(a, (Weight(values),)) if c is None else calls.addmm_operands(c, a, values)
        return layers.shared_route(given, layout)

    choices = {False: exact(b, "nn"), True: exact(b.T, "nt")}
    transposed = layouts.learn(b) if layers.matters(choices.values()) else False
    if transposed is None:
        return None
    weight_routes.keep(key, choices[transposed], [b], era)
    return choices[transposed]
