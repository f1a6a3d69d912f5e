"""Lets MLX's linear layers and embeddings reach their winners without running their own code.

That saves the host a microsecond a call, and shows whose weight a matrix is. A subclass, or a
method that is not the one written out here, runs its own code, whose product is then dispatched.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial, wraps
from typing import Any

import mlx.core as mx

from autotune import stock
from autotune.dispatch import route
from autotune.dispatch.wrapping import dispatching
from autotune.ops.matmul import calls
from autotune.ops.matmul.regions import LARGEST_EXACT_M
from autotune.ops.operation import Bound, Function, unknown_layout
from autotune.patching import layouts
from autotune.patching.layouts import noted
from autotune.patching.patcher import Maker, Place, is_native

Method = Callable[..., mx.array]

_PACKED = "mx quantized_matmul get group_size bits mode weight scales biases transpose"
# The names and strings in each method's code. A later MLX that adds an argument changes them.
_KNOWN_CODE = {
    "Linear.__call__": "mx addmm T bias weight",
    "Embedding.as_linear": "T weight",
    "QuantizedLinear.__call__": f"{_PACKED} bias",
    "QuantizedEmbedding.as_linear": _PACKED,
}
_array = mx.array
# A module looks its methods up slowly, since it has a `__getattr__`.
_get: Callable[[Any, str], Any] = dict.get


def hooks() -> Iterator[tuple[tuple[str, ...], Place, Maker]]:
    """Yield each layer's method, with the `op`s whose winners replace it, and its hook's maker."""
    import mlx.nn as nn

    for ops, cls, name, make in (
        (("matmul", "addmm"), nn.Linear, "__call__", _dense),
        (("matmul",), nn.Embedding, "as_linear", _dense),
        (("quantized_matmul",), nn.QuantizedLinear, "__call__", _quantized),
        (("quantized_matmul",), nn.QuantizedEmbedding, "as_linear", _quantized),
    ):
        yield ops, (cls, name), partial(make, cls, name == "__call__")


@cache
def learning_layouts(function: Function) -> Function:
    """Make the function learn the layout of any weight that it is given repeatedly."""
    if function.is_view is not unknown_layout:
        return function
    return replace(function, is_view=lambda w, _: layouts.of(w) if type(w) is _array else None)


def _unchanged(function: Function, own: Any) -> tuple[Any, ...]:
    """List MLX's function and our hook. Anything else in their place is a user's, and must run."""
    return (dispatching(learning_layouts(function), own), own) if is_native(own) else ()


def _is_known(own: Any) -> bool:
    code = getattr(own, "__code__", None)
    if code is None or not own.__globals__.get("__name__", "").startswith("mlx.nn."):
        return False
    constants = (c if isinstance(c, tuple) else [c] for c in code.co_consts)
    words = {c for some in constants for c in some if isinstance(c, str) and c.isidentifier()}
    return words.union(code.co_names) == set(_KNOWN_CODE.get(code.co_qualname, "").split())


def _bind_dense(x: mx.array, w: mx.array, bias: mx.array | None) -> Bound:
    size, shape, known = x.size, w.shape, noted.get(id(w))
    settings = _SETTINGS[None if known is None else known.transposed]
    ranged = size if size <= LARGEST_EXACT_M * shape[-1] else calls.size_range(x, w)
    key = (settings, ranged, shape, x.dtype, w.itemsize, None if bias is None else bias.ndim)
    return (x, w, bias), key


# `w.T` is a transposed view, unless `w` is known to be one itself.
_SETTINGS = {t: (True, False, True, None if t is None else not t) for t in (None, False, True)}
_DENSE = Function(
    "mlx.nn.Linear",
    _bind_dense,
    calls.read_dense,
    is_view=lambda w, layer: not layouts.of(w, layer),
)


def _dense(cls: Any, biased: bool, own: Method) -> Method:
    serve = route.server(_DENSE)
    operators = _unchanged(calls.OPERATOR, stock.matmul_operator)
    addmms = _unchanged(calls.ADDMM, stock.addmm)

    @wraps(own)
    def hook(self: Any, x: mx.array) -> Any:
        w, bias = _get(self, "weight"), None
        if biased and "bias" in self:
            plain = type(bias := _get(self, "bias")) is _array and mx.addmm in addmms
        else:
            plain = _array.__matmul__ in operators
        if not (plain and type(self) is cls and type(x) is type(w) is _array):
            return own(self, x)
        try:
            bound = _bind_dense(x, w, bias) if w.ndim == 2 else None
        except route.MISFITS:
            bound = None
        if (y := serve(bound, None, self)) is not None:
            return y
        return stock.matmul_operator(x, w.T) if bias is None else stock.addmm(bias, x, w.T)

    return hook if _is_known(own) else own


def _quantized(cls: Any, biased: bool, own: Method) -> Method:
    bind, serve = calls.QUANTIZED.bind, route.server(calls.QUANTIZED)
    products = _unchanged(calls.QUANTIZED, stock.quantized_matmul)

    @wraps(own)
    def hook(self: Any, x: mx.array) -> Any:
        if type(self) is not cls or mx.quantized_matmul not in products:
            return own(self, x)
        w, scales, biases = _get(self, "weight"), _get(self, "scales"), _get(self, "biases")
        group_size, bits, mode = self.group_size, self.bits, self.mode
        try:
            bound = bind(x, w, scales, biases, True, group_size, bits, mode)
        except route.MISFITS:
            return own(self, x)
        if (y := serve(bound)) is None:
            y = stock.quantized_matmul(x, w, scales, biases, True, group_size, bits, mode)
        return y + self["bias"] if biased and "bias" in self else y

    return hook if _is_known(own) else own
