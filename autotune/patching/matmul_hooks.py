"""Where MLX makes products, and the hook for each place."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import mlx.core as mx

from autotune.dispatch import dispatcher
from autotune.dispatch.matmul import tuned_quantized_matmul
from autotune.dispatch.table import Table
from autotune.ops.matmul.problem import Matmul
from autotune.patching import layers, layouts, operators
from autotune.patching.places import Function, Maker, Place, instead_of_native

_OPS = ("matmul", "addmm", "quantized_matmul")


def wanted(known: Table | None) -> dict[Place, Maker]:
    """The hooks for the kinds of product that have a winner. With no table, those that count."""
    import mlx.nn as nn

    products = [p for p in (known.candidates() if known else ()) if isinstance(p, Matmul)]
    layouts.watch((p.n, p.k) for p in products if p.quantization is None)
    ops = {op for op in _OPS if not known or known.has_winners(p for p in products if p.op == op)}
    hooks: dict[Place, Maker] = {}
    if "matmul" in ops:
        hooks[mx, "matmul"] = _instead("mx.matmul", operators.matmul)
        hooks[mx.array, "__matmul__"] = _instead("@", operators.operator)
        hooks[nn.Embedding, "as_linear"] = partial(layers.dense, nn.Embedding, False)
    if "addmm" in ops:
        hooks[mx, "addmm"] = _instead("mx.addmm", operators.addmm)
    if ops & {"matmul", "addmm"}:
        hooks[nn.Linear, "__call__"] = partial(layers.dense, nn.Linear, True)
    if "quantized_matmul" in ops:
        hooks[mx, "quantized_matmul"] = _instead("mx.quantized_matmul", tuned_quantized_matmul)
        linear, embedding = nn.QuantizedLinear, nn.QuantizedEmbedding
        hooks[linear, "__call__"] = partial(layers.quantized, linear, True)
        hooks[embedding, "as_linear"] = partial(layers.quantized, embedding, False)
    if known is None:
        hooks |= {(mx, name): _differentiating for name in ("grad", "value_and_grad", "vjp")}
    return hooks


def _instead(name: str, hook: Function) -> Maker:
    return instead_of_native(name, lambda own: hook)


def _differentiating(own: Function) -> Function:
    """In place of `mx.grad` and its kin, while calls are counted."""

    @wraps(own)
    def hook(fun: Any, *arguments: Any, **keywords: Any) -> Any:
        return own(_counting_backward(fun) if callable(fun) else fun, *arguments, **keywords)

    return hook


def _counting_backward(forward: Callable[..., Any]) -> Function:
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
            if reverse and not dispatcher.active_table().has_winners([reverse]):
                dispatcher.tally(reverse).fallback += calls.fallback
        return result

    return counted
