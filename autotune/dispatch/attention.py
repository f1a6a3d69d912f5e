"""`tuned_attention`, the hook for mlx-lm's quantized cache, and the plans of a replayed step.

The number of keys changes at every step, so nothing here is traced or kept for each length.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import mlx.core as mx

from autotune import stock
from autotune.dispatch import dispatcher, probes
from autotune.dispatch.route import Route, device_type
from autotune.errors import AutotuneError
from autotune.families.family import Plan
from autotune.ops.attention import calls
from autotune.ops.attention.operands import Operands
from autotune.ops.attention.problem import MOST_ROWS, Attention, key_range

_routes = dispatcher.routes
_PROMPT = Route(dispatcher.tally(f"attention for over {MOST_ROWS} query rows is left to MLX"))
_ODD = Route(dispatcher.tally("attention is given arguments that no kernel takes"))


def tuned_attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    *,
    scale: float,
    window_size: int = -1,
    mask: mx.array | str | None = None,
    sinks: mx.array | None = None,
    force_fused: bool = False,
    stream: Any = None,
    **others: Any,
) -> mx.array:
    """`mx.fast.scaled_dot_product_attention`, through the winner for this call if there is one.

    Keys and values are read where they lie, so slices of a cache cost no copy. A call with a
    keyword that a later MLX has added is left to MLX.
    """
    try:
        # Falling back is always right, so a miss is known by a key that is cheap and incomplete.
        _, kv_heads, slots, _ = k.shape
        form = getattr(mask, "dtype", mask), sinks is None, window_size, v.shape[3]
        short = q.shape, q.dtype, kv_heads, (slots - 1).bit_length(), form
        missed = _routes.get(short)
    except (AttributeError, IndexError, TypeError, ValueError):
        missed = _ODD
    if missed or others or force_fused is not False:
        (missed or _ODD).tally.fallback += 1
    elif call := _readable(calls.operands_of, q, k, v, scale, window_size, mask, sinks):
        route = _route(call)
        if (output := _tuned(route, call, stream)) is not None:
            return output
        if route is _PROMPT or _always_misses(route):
            dispatcher.learn(short, lambda: route)
    return stock.attention(
        q,
        k,
        v,
        scale=scale,
        window_size=window_size,
        mask=mask,
        sinks=sinks,
        force_fused=force_fused,
        stream=stream,
        **others,
    )


def _for_quantized_cache(own: Callable[..., mx.array]) -> Callable[..., mx.array]:
    @wraps(own)
    def hook(*arguments: Any, **keywords: Any) -> mx.array:
        call = _readable(calls.quantized_operands_of, *arguments, **keywords)
        output = _tuned(_route(call), call, None) if call else None
        return own(*arguments, **keywords) if output is None else output

    return hook


HOOKS = {"scaled_dot_product_attention": tuned_attention}
MAKERS = {"quantized_scaled_dot_product_attention": _for_quantized_cache}


def bare_plan(call: Operands) -> Plan | None:
    """The winner's plan, for a trace that no transform will see, or None. It counts as one call."""
    try:
        # A window that holds every slot hides none.
        problem = _read(call._replace(window=0) if call.window >= call.slots else call)
    except AutotuneError as error:
        dispatcher.tally(str(error)).fallback += 1
        return None
    route = dispatcher.route(problem)
    if (plan := route.plan) is None or mx.default_device().type != route.target:
        route.tally.fallback += 1
        return None
    route.tally.tuned += 1
    return lambda operands: list(plan(*operands.arrays))


def _readable(read: Callable[..., Operands], *arguments: Any, **keywords: Any) -> Operands | None:
    """The call's operands, or None once it is counted as left to MLX."""
    try:
        return read(*arguments, **keywords)
    except TypeError:
        _ODD.tally.fallback += 1
    except AutotuneError as error:
        dispatcher.tally(str(error)).fallback += 1
    return None


def _always_misses(route: Route) -> bool:
    """Whether the route's problem has no winner at any size of its range."""
    return not route.plan and route.problem is not None


def _tuned(route: Route, call: Operands, stream: Any) -> mx.array | None:
    if route.plan is None or route.eager is None:
        outputs = None
    elif stream is not None:
        if device_type(stream) is route.target:
            with mx.stream(stream):
                return _tuned(route, call, None)
        outputs = None
    elif probes.is_traced(*(arrays := call.arrays)):
        outputs = route.eager(*arrays)
    else:
        # The route's key has settled all that its guard would check.
        outputs = route.plan(*arrays) if mx.default_device().type == route.target else None
    if not outputs:
        route.tally.fallback += 1
        return None
    route.tally.tuned += 1
    return outputs[0]


def _route(call: Operands) -> Route:
    """By every shape, dtype and setting, with more than a few keys reduced to their octave."""
    try:
        shape, slots, mask, sinks = call.queries.shape, call.slots, call.mask, call.sinks
        if shape[2] > MOST_ROWS:
            return _PROMPT
        forms = [shape, call.queries.dtype, call.scale, call.causal, call.window]
        for array in (*call.keys, *call.values):
            batch, heads, length, width = array.shape
            forms += type(array), batch, heads, length == slots, width, array.dtype
        if mask is not None:
            last = mask.shape[-1:]
            forms += type(mask), mask.shape[:-1], last == (slots,), last == (1,), mask.dtype
        if sinks is not None:
            forms += "sinks", type(sinks), sinks.shape, sinks.dtype
        key = (type(call.queries), min(slots, MOST_ROWS), (slots - 1).bit_length(), *forms)
        return _routes.get(key) or dispatcher.learn_range(key, (key, slots), _read, call)
    except (AttributeError, IndexError, TypeError, ValueError):
        # Not arrays of four axes. Stock will say so.
        return _ODD


def _read(call: Operands) -> Attention:
    problem = calls.read(call)
    # A range is counted, and so tuned, under its first size. A few keys say nothing about splits.
    dispatcher.tally(problem.at(max(problem.keys, key_range(1)[1])))
    return problem
