"""Runs mlx-lm's common transformer block as four launches in place of ten.

q, k and v are one launch; gate, up and the SwiGLU another; o_proj and down_proj each add their
residual. Each of the four is taken only where it has a winner. The layers are read at every call,
so nothing here can fall behind the model.
"""

import inspect
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache
from math import prod
from types import ModuleType
from typing import Any

import mlx.core as mx

from autotune.operands import Operands, Shape, Weight
from autotune.problem import LARGEST_SIZE, Problem
from autotune.runtime import endings, identity, layers, layouts
from autotune.runtime.dispatch import Route
from autotune.runtime.endings import Launch
from autotune.runtime.identity import routes

# Mistral's models use the first and the last.
MODULES = tuple(f"mlx_lm.models.{name}" for name in ("llama", "qwen2", "qwen3", "ministral3"))
# A plain attribute of a fused block: it is no parameter, and it follows a copy.
MARK = "_autotune_fused"
_BLOCK_NAMES = ("self_attn", "input_layernorm", "mlp", "post_attention_layernorm")
_MLP_NAMES = ("down_proj", "swiglu", "gate_proj", "up_proj")
_PARTS = ("weight", "scales", "biases", "bias")

# Whether marked blocks run fused, and whether all others do too.
enabled = everywhere = False
# The `Problem.key` values of M that have a fused winner, or None to count every M.
rows: frozenset[int] | None = None


class _Attention:
    """Stands in for `self` in mlx-lm's own attention, with projections that are already made."""


def is_fused(subject: Problem | str) -> bool:
    """Whether this is a block's problem, or a reason why a block's layers stay apart."""
    if isinstance(subject, str):
        return subject in (layers.MIXED_FORMATS, layers.VIEWS)
    return bool(subject.group) or subject.epilogue.residual


def known_classes() -> list[type]:
    """The block classes that are loaded, and whose code is the code that `hook` stands for."""
    found = (_block_class(module) for name in MODULES if (module := sys.modules.get(name)))
    return [block for block in found if block]


def _block_class(module: ModuleType) -> type | None:
    try:
        block, attention, mlp = module.TransformerBlock, module.Attention, module.MLP
        call = getattr(block.__call__, "unfused", block.__call__)
        expected = _as_expected(call, attention.__call__, mlp.__call__, frozenset(vars(attention)))
    except (AttributeError, OSError, TypeError):
        return None
    return block if expected else None


@cache
def _as_expected(call: Any, attend: Any, expand: Any, methods: frozenset[str]) -> bool:
    block, attention, mlp = call.__code__, attend.__code__, expand.__code__
    ending = inspect.getsource(attention).strip().splitlines()[-1].strip()
    return (
        (block.co_names, mlp.co_names) == (_BLOCK_NAMES, _MLP_NAMES)
        and all(constant is None for constant in block.co_consts + mlp.co_consts)
        and block.co_varnames[: block.co_argcount] == attention.co_varnames[: attention.co_argcount]
        # The stand-in has the attention's attributes, but none of its methods.
        and methods.isdisjoint(attention.co_names)
        and ending.startswith("return self.o_proj(")
    )


def hook(own: Callable[..., mx.array]) -> Callable[..., mx.array]:
    """In place of `own`, the `__call__` of one of the `known_classes`."""
    module = sys.modules[own.__module__]
    attention_class, mlp_class, swiglu = module.Attention, module.MLP, module.swiglu
    attend, expand = attention_class.__call__, mlp_class.__call__
    plain = {module.nn.Linear, module.nn.QuantizedLinear}
    rms_norm = module.nn.RMSNorm.__call__
    joinable = rms_norm if endings.is_plain_norm(rms_norm) else None

    def grouped(
        x: mx.array, group: Sequence[Any], activation: str | None, made: list[Launch]
    ) -> Any:
        arrays: list[mx.array] = []
        for layer in group:
            if type(layer) not in plain:
                return None
            arrays += layer.values()
        key = (activation, x.shape, x.dtype, *map(id, arrays))
        route = routes.get(key) or _learn(key, x, group, activation, None)
        if route and (outputs := route.call(None, x, *arrays)):
            made.append(Launch(route, len(arrays)))
            return outputs
        return None

    def added(x: mx.array, layer: Any, residual: mx.array, made: list[Launch]) -> mx.array:
        if type(layer) in plain:
            arrays = layer.values()
            key = (residual.dtype, residual.shape, x.shape, x.dtype, *map(id, arrays))
            route = routes.get(key) or _learn(key, x, [layer], None, residual)
            if route and (outputs := route.call(None, x, *arrays, residual)):
                made.append(Launch(route, len(arrays)))
                return outputs[0]
        return residual + layer(x)

    def end(attended: mx.array, x: mx.array, norm: Any, *four: Any) -> mx.array:
        o, gate, up, down = four
        key, era = None, identity.era
        if type(norm).__call__ is joinable and plain.issuperset(map(type, four)):
            weights = [norm["weight"], *o.values(), *gate.values(), *up.values(), *down.values()]
            key = (norm.eps, x.shape, x.dtype, *map(id, weights))
            if route := routes.get(key):
                if outputs := route.call(None, attended, x, *weights):
                    return outputs[0]
                key = None
        made: list[Launch] = []
        h = added(attended, o, x, made)
        hidden = norm(h)
        gated = grouped(hidden, (gate, up), "swiglu", made)
        y = added(gated[0] if gated else swiglu(gate(hidden), up(hidden)), down, h, made)
        if key and len(made) == 3:
            endings.keep(key, made, norm.eps, weights, era)
        return y

    def call(self: Any, x: mx.array, *rest: Any, **named: Any) -> mx.array:
        if not (enabled and (everywhere or MARK in self.__dict__) and _covered(x.shape, rows)):
            return own(self, x, *rest, **named)
        try:
            attention, mlp = self["self_attn"], self["mlp"]
            first_norm, second_norm = self["input_layernorm"], self["post_attention_layernorm"]
            qkv = attention["q_proj"], attention["k_proj"], attention["v_proj"]
            o, gate, up = attention["o_proj"], mlp["gate_proj"], mlp["up_proj"]
            down = mlp["down_proj"]
            usual = type(attention).__call__ is attend and type(mlp).__call__ is expand
        except (KeyError, TypeError):
            usual = False
        if not usual or type(attention) is not attention_class:
            return own(self, x, *rest, **named)

        normed, stand_in = first_norm(x), _Attention()
        # `_held` makes any use of o_proj's result, other than returning it, an error.
        stand_in.__dict__ = parts = {**attention.__dict__, **attention, "o_proj": _held}
        if made := grouped(normed, qkv, None, []):
            parts["q_proj"] = lambda y: made[0] if y is normed else qkv[0](y)
            parts["k_proj"] = lambda y: made[1] if y is normed else qkv[1](y)
            parts["v_proj"] = lambda y: made[2] if y is normed else qkv[2](y)
        attended = attend(stand_in, normed, *rest, **named)["input"]
        return end(attended, x, second_norm, o, gate, up, down)

    vars(call)["unfused"] = own
    return call


@lru_cache(maxsize=256)
def _covered(shape: Shape, known: frozenset[int] | None) -> bool:
    m = prod(shape[:-1])
    return known is None or (1 <= m <= LARGEST_SIZE and Problem(m, 1, 1).key.m in known)


def _held(x: mx.array) -> dict[str, mx.array]:
    return {"input": x}


def _learn(
    key: Hashable,
    x: mx.array,
    group: Sequence[Any],
    activation: str | None,
    residual: mx.array | None,
) -> Route | None:
    # A kernel is handed each layer's values as they come, so they must be these, in this order.
    if any(list(layer) != [name for name in _PARTS if name in layer] for layer in group):
        return None
    if not all("scales" in layer or layouts.settled(layer.get("weight"), layer) for layer in group):
        return None
    weights = tuple(Weight(*map(layer.get, _PARTS)) for layer in group)
    return layers.learn(key, key, Operands(x, weights, residual), group, activation)
