"""The methods that `patch()` gives MLX's linear layers and embeddings.

The bodies of the hooks are the hot path. A call is known by the size of its input and the identity
of one of its weights, which are quicker to read than shapes and dtypes. The guard checks the rest.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import mlx.core as mx

from autotune import stock
from autotune.dispatch import dispatcher, lookup
from autotune.dispatch.dispatcher import Route
from autotune.errors import AutotuneError
from autotune.ops.formats import Quantization
from autotune.ops.matmul.operands import Operands, Weight
from autotune.patching import layouts, weight_routes
from autotune.patching.weight_routes import noted, routes

Method = Callable[..., mx.array]

MIXED_FORMATS = "weights of different formats are not fused"
VIEWS = "a transposed view is not fused"
NO_LAYOUT = Route(dispatcher.tally("a layer's weight is new or is being traced"))
# Set while calls are recorded, when an untuned weight's layout is worth learning too.
curious = False
# A module looks its methods up slowly, since it has a `__getattr__`.
_get: Callable[[Any, str], Any] = dict.get


def dense(own: Method, biased: bool) -> Method:
    """In place of `nn.Linear.__call__`, or, if not `biased`, of `nn.Embedding.as_linear`."""

    def hook(self: Any, x: mx.array) -> mx.array:
        w, bias = _get(self, "weight"), _get(self, "bias") if biased else None
        try:
            key: object = (x.size, type(x), id(w), bias is None)
            route = routes.get(key) or routes.get(full := (key, x.shape, x.dtype))
        except (AttributeError, TypeError):
            return own(self, x)
        if route is None:
            if not layouts.settled(w, self):
                route = NO_LAYOUT
            elif (route := learn(key, full, Operands(x, (Weight(w, bias=bias),)), [self])) is None:
                return own(self, x)
        if route.run is None:
            route.tally.fallback += 1
        else:
            stored = w.T if noted[id(w)].transposed else w
            arrays = (x, stored) if bias is None else (x, stored, bias)
            if outputs := route.call(None, *arrays):
                return outputs[0]
        return stock.matmul_operator(x, w.T) if bias is None else stock.addmm(bias, x, w.T)

    return hook


def quantized(own: Method, biased: bool) -> Method:
    """In place of the same methods of `nn.QuantizedLinear` and `nn.QuantizedEmbedding`."""

    def hook(self: Any, x: mx.array) -> mx.array:
        w, scales, biases = _get(self, "weight"), _get(self, "scales"), _get(self, "biases")
        try:
            # Only the affine formats, which have biases, tie the dtype to that of the scales.
            key: object = (x.size, type(x), id(scales), biases is None and x.dtype)
            route = routes.get(key) or routes.get(full := (key, x.shape, x.dtype))
        except (AttributeError, TypeError):
            return own(self, x)
        route = route or learn(key, full, Operands(x, (Weight(w, scales, biases),)), [self])
        if route is None:
            return own(self, x)
        run = route.run
        if outputs := run and (run(x, w, scales) if biases is None else run(x, w, scales, biases)):
            route.tally.tuned += 1
            y = outputs[0]
        else:
            route.tally.fallback += 1
            y = stock.quantized_matmul(
                x, w, scales, biases, True, self.group_size, self.bits, self.mode
            )
        return y + self["bias"] if biased and "bias" in self else y

    return hook


def learn(
    key: object,
    full: object,
    operands: Operands,
    layers: Sequence[Any],
    activation: str | None = None,
) -> Route | None:
    """The route for a call of these layers, or None if it is for their own code to deal with.

    A call that poses no problem must not decide the route of others that share its short `key`, so
    its route is kept under the `full` one.
    """
    weights = [part for weight in operands.weights for part in weight if part is not None]
    if not all(isinstance(array, mx.array) for array in operands.arrays):
        return None
    if any(weight.values is None or weight.values.ndim != 2 for weight in operands.weights):
        return None
    era = weight_routes.era
    if operands.weights[0].scales is None:
        route = _dense_route(operands, activation)
    else:
        route = _quantized_route(operands, layers, activation)
    if route is not NO_LAYOUT:
        weight_routes.keep(key if route.readable else full, route, weights, era)
    return route


def matters(choices: Iterable[Route]) -> bool:
    """Whether a layout that would decide between these routes is worth learning."""
    return curious or any(route.run for route in choices)


def _dense_route(operands: Operands, activation: str | None) -> Route:
    # By whether the weights are transposed views.
    choices = {False: shared_route(operands, "nt", None, activation)}
    if len(operands.weights) == 1 and operands.residual is None:
        weight = operands.weights[0]
        stored = weight._replace(values=weight.values.T)
        choices[True] = shared_route(operands._replace(weights=(stored,)), "nn")
    if not matters(choices.values()):
        return choices[False]
    found = [layouts.learn(weight.values) for weight in operands.weights]
    if None in found:
        return NO_LAYOUT
    return choices.get(any(found)) or Route(dispatcher.tally(VIEWS))


def _quantized_route(operands: Operands, layers: Sequence[Any], activation: str | None) -> Route:
    try:
        first, *rest = (_packing(layer) for layer in layers)
    except AutotuneError as error:
        return Route(dispatcher.tally(str(error)))
    if any(other != first for other in rest):
        return Route(dispatcher.tally(MIXED_FORMATS))
    return shared_route(operands, "nt", first, activation)


def _packing(layer: Any) -> Quantization | None:
    return Quantization.of(layer.bits, layer.group_size, layer.mode) if "scales" in layer else None


def shared_route(
    operands: Operands,
    layout: str,
    packing: Quantization | None = None,
    activation: str | None = None,
) -> Route:
    """The one route of all layers whose arrays have these shapes."""
    parts = (part for weight in operands.weights for part in weight)
    key = (lookup.signature((operands.x, *parts, operands.residual)), layout, packing, activation)
    route = dispatcher.routes.get(key)
    return route or dispatcher.learn(key, lookup.exact, operands, layout, packing, activation)
