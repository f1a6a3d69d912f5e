"""The methods that `patch()` gives MLX's linear layers and embeddings. They are the hot path.

A hook takes a winner only for an instance of MLX's own class, whose method is the one written out
here. In every other case it calls the method that it replaced, whose product is then dispatched
like any other.
"""

import threading
from collections.abc import Callable
from functools import wraps
from math import prod
from typing import Any

import mlx.core as mx

from autotune import stock
from autotune.dispatch import matmul_reading as reading
from autotune.dispatch.matmul import tuned_quantized_matmul
from autotune.dispatch.matmul_routes import learn, routes
from autotune.ops.matmul.operands import Weight
from autotune.ops.matmul.regions import LARGEST_EXACT_M
from autotune.patching import layouts, operators
from autotune.patching.layouts import noted
from autotune.patching.operators import passing
from autotune.patching.places import is_native

Method = Callable[..., mx.array]

_PACKED = {"mx", "quantized_matmul", "get", "group_size", "bits", "mode"}
# The names that each method's code uses. A later MLX whose code differs keeps its own method.
_KNOWN_CODE = {
    "Linear.__call__": {"mx", "addmm", "T"},
    "Embedding.as_linear": {"weight", "T"},
    "QuantizedLinear.__call__": _PACKED,
    "QuantizedEmbedding.as_linear": _PACKED,
}
# What a layer's own code may reach, for a winner to stand in for it: anything else is a user's.
_PRODUCTS = (
    operators.operator,
    operators.addmm,
    tuned_quantized_matmul,
    *filter(is_native, (stock.matmul_operator, stock.addmm, stock.quantized_matmul)),
)
_array, _thread = mx.array, threading.get_ident
# A module looks its methods up slowly, since it has a `__getattr__`.
_get: Callable[[Any, str], Any] = dict.get


def _is_known(own: Any) -> bool:
    code = getattr(own, "__code__", None)
    module = getattr(own, "__globals__", {}).get("__name__", "")
    if code is None or not module.startswith("mlx.nn."):
        return False
    return set(code.co_names) == _KNOWN_CODE.get(code.co_qualname)


def dense(cls: Any, biased: bool, own: Method) -> Method:
    """In place of `nn.Linear.__call__`, or, if not `biased`, of `nn.Embedding.as_linear`."""

    @wraps(own)
    def hook(self: Any, x: mx.array) -> mx.array:
        if type(self) is not cls:
            return own(self, x)
        w, bias = _get(self, "weight"), None
        if biased and "bias" in self:
            plain = type(bias := _get(self, "bias")) is _array and mx.addmm in _PRODUCTS
        else:
            plain = _array.__matmul__ in _PRODUCTS
        if not (plain and type(x) is type(w) is _array and w.ndim == 2):
            return own(self, x)
        known = noted.get(id(w))
        if known is None or (view := known.transposed) is None:
            view = bool(layouts.of(w, self))
        key = (x.shape, x.dtype, w.shape, None if bias is None else bias.ndim, view, "layer")
        if (route := routes.get(key)) is None:
            stored = w.T if view else w
            route = learn(key, x, (w,), bias, False, reading.stated, x, stored, bias, not view)
        if run := route.run:
            stored = w.T if view else w
            if outputs := run(x, stored) if bias is None else run(x, stored, bias):
                route.tally.tuned += 1
                return outputs[0]
        route.tally.fallback += 1
        passing.add(thread := _thread())
        try:
            return own(self, x)
        finally:
            passing.discard(thread)

    return hook if _is_known(own) else own


def quantized(cls: Any, biased: bool, own: Method) -> Method:
    """In place of the same methods of `nn.QuantizedLinear` and `nn.QuantizedEmbedding`.

    It is only a short cut to a winner. A miss is counted by `mx.quantized_matmul`'s hook.
    """

    @wraps(own)
    def hook(self: Any, x: mx.array) -> mx.array:
        if type(self) is not cls or mx.quantized_matmul not in _PRODUCTS:
            return own(self, x)
        w, scales, biases = _get(self, "weight"), _get(self, "scales"), _get(self, "biases")
        try:
            packing = self.group_size, self.bits, self.mode
            key = (x.size, w.shape, packing, type(x), type(w), type(scales), type(biases))
            route = routes.get(key)
        except (AttributeError, TypeError):
            return own(self, x)
        if route is None:
            # Prompts come in ever new lengths, and are too dear for a short cut to matter.
            if type(x) is not _array or prod(x.shape[:-1]) > LARGEST_EXACT_M:
                return own(self, x)
            weight = Weight(w, scales, biases)
            route = learn(key, x, weight, None, False, reading.quantized, x, weight, True, *packing)
        run = route.run
        if outputs := run and (run(x, w, scales) if biases is None else run(x, w, scales, biases)):
            route.tally.tuned += 1
            y: mx.array = outputs[0]
            return y + self["bias"] if biased and "bias" in self else y
        return own(self, x)

    return hook if _is_known(own) else own
