"""Wraps a function so that each call runs its winner if it has one, and otherwise the function.

The wrapper is generated with the signature that the operation declares, as `dataclasses` generates
`__init__`. Passing `*args` and `**kwargs` on would cost a call with keywords half as much again.
"""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import cache, update_wrapper
from inspect import Parameter, Signature, isfunction, signature
from typing import Any, TypeVar, cast

import mlx.core as mx

from autotune.dispatch import dispatcher, route
from autotune.ops import registry as operations
from autotune.ops.operation import Function

F = TypeVar("F", bound=Callable[..., Any])

UNKNOWN_ARGUMENT = "the call has an argument that this release does not know"
# Reading a call costs more than MLX takes to build a small product, so it ends after this many.
_COUNTED_MISSES = 1024
_SOURCE = """
def call{signature}:
    if more or others or stream is not None:
        return detour([{positional}], dict({keywords}), more, others, stream)
    if idle and type({weight}) is array and (tally := idle.get({weight}.shape)):
        tally.fallback += 1
        return own({positional}, {keywords})
    try:
        bound = bind({positional}, {keywords})
        route = routes.get(bound[1])
    except MISFITS:
        bound = route = None
    if route is not None and route.run is None and not route.by_layout:
        route.tally.fallback += 1
        route.misses += 1
        if route.misses == MISSES:
            retire({weight})
    elif (result := serve(bound, route)) is not None:
        return result
    return own({positional}, {keywords})
"""


@cache
def dispatching(function: Function, own: F) -> F:
    """Wrap `own` under its own name. One whose parameters are not those declared is left alone."""
    declared = list(signature(function.bind).parameters)
    if isfunction(own) and list(signature(own).parameters)[: len(declared)] != declared:
        return own
    return cast(F, update_wrapper(wrapper(function, own), own))


def wrapper(function: Function, own: F) -> F:
    """Make a new wrapper of `own`, which takes the declared arguments, a stream and any others."""
    bind, serve = function.bind, route.server(function)
    accepted: set[Hashable] = set()
    # By a weight's shape. It is emptied with the routes.
    idle = dispatcher.routes[function, "idle"]

    def detour(
        given: list[Any], named: dict[str, Any], more: Any, others: dict[str, Any], stream: Any
    ) -> Any:
        """Make a call that has a stream, or arguments that a later MLX has added."""
        added, form, result = [*more, *others.values()], (len(more), *others), None
        # Only `own` can tell a new argument from a misspelt one, so it gets the first such call.
        if added and (form not in accepted or any(value is not None for value in added)):
            dispatcher.tally(UNKNOWN_ARGUMENT).fallback += 1
        else:
            try:
                usable = stream is None or device_type(stream) is not None
                bound = bind(*given, **named) if usable else None
            except route.MISFITS:
                bound = None
            with nullcontext() if bound is None or stream is None else mx.stream(stream):
                result = serve(bound)
        if result is None:
            streams = {} if stream is None else {"stream": stream}
            result = own(*given, *more, **named, **streams, **others)
            accepted.add(form)
        return result

    def retire(weight: Any) -> None:
        """Stop reading the calls with weights of this shape, if none of them can have a winner."""
        with dispatcher.lock:
            if type(weight) is mx.array and not (dispatcher.counting or _may_win(weight.shape)):
                shape = "x".join(map(str, weight.shape))
                idle[weight.shape] = dispatcher.tally(f"no winner takes a weight stored as {shape}")

    declared = [p.replace(annotation=p.empty) for p in signature(bind).parameters.values()]
    by_place = [p for p in declared if p.kind is not p.KEYWORD_ONLY]
    by_name = declared[len(by_place) :]
    parameters = [
        *by_place,
        Parameter("more", Parameter.VAR_POSITIONAL),
        *by_name,
        Parameter("stream", Parameter.KEYWORD_ONLY, default=None),
        Parameter("others", Parameter.VAR_KEYWORD),
    ]
    source = _SOURCE.format(
        signature=Signature(parameters),
        # MLX calls the weight of every product `w` or `b`.
        weight=next((p.name for p in by_place if p.name in ("w", "b")), "stream"),
        positional=", ".join(p.name for p in by_place),
        keywords=", ".join(f"{p.name}={p.name}" for p in by_name),
    )
    scope = {"bind": bind, "serve": serve, "own": own, "detour": detour, "MISFITS": route.MISFITS}
    scope |= {"routes": dispatcher.routes[function], "idle": idle, "retire": retire}
    scope |= {"MISSES": _COUNTED_MISSES, "array": mx.array}
    exec(compile(source, f"<dispatch of {function.name}>", "exec"), scope)
    return cast(F, scope["call"])


def _may_win(shape: tuple[int, ...]) -> bool:
    """Say whether any winner that a call would take has such matrices, either way round."""
    known = dispatcher.active_table()
    for problem in known.candidates():
        arrays = operations.of(problem).signature.zeros(problem)
        alike = any(sorted(array.shape[-2:]) == sorted(shape[-2:]) for array in arrays)
        if alike and known.serves_calls([problem]):
            return True
    return False


def device_type(stream: Any) -> mx.DeviceType | None:
    """The kind of device of anything that MLX takes as a stream, if this machine has one."""
    device = getattr(stream, "device", stream)
    kind = device.type if isinstance(device, mx.Device) else device
    return kind if isinstance(kind, mx.DeviceType) and mx.is_available(mx.Device(kind)) else None
