"""Makes a launch plan cheap to call, and as safe under every transform as the stock call."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import count
from typing import Any

import mlx.core as mx

from autotune import stock
from autotune.families.family import Plan
from autotune.ops import registry as operations
from autotune.ops.operation import Call
from autotune.ops.problem import Problem

_MARKER = mx.array(0)
_serials = count()
_joining = ContextVar("joining", default=False)


def compiled(problem: Problem, plan: Plan, target: mx.DeviceType) -> Call:
    """The plan behind `mx.compile`, which replays its graph without running any Python.

    MLX runs `body` in two ways. For ordinary arrays it traces it once on placeholders, and no
    transform ever sees that graph, so the bare plan will do. For the arrays of an outer compile,
    grad or vmap it runs it inline on every call, and the plan then needs its rules.

    A call off the `target` device, or whose arrays do not pose the problem, gets no outputs. MLX
    traces again for any new shape, dtype or default stream, so these checks cost nothing per call.
    """
    operation = operations.of(problem)
    fallback = operation.stock_call(problem)

    def bare(*arrays: mx.array) -> Sequence[mx.array]:
        return plan(operation.unflatten(problem, arrays))

    with_rules = _with_rules(bare, fallback)

    def body(marker: mx.array, serial: int, *arrays: mx.array) -> Sequence[mx.array]:
        on_target = mx.default_device().type == target
        if not (on_target and operation.poses(problem, operation.unflatten(problem, arrays))):
            return ()
        if _joining.get() or _is_placeholder(marker):
            return bare(*arrays)
        # A plan is made for fixed shapes, and a shapeless trace is replayed with others.
        return fallback(*arrays) if _tracing_without_shapes() else with_rules(*arrays)

    return _compiled(body)


@contextmanager
def bare_plans() -> Iterator[None]:
    """Within this, plans are put in with no rules. Only for a trace that no transform will see."""
    token = _joining.set(True)
    try:
        yield
    finally:
        _joining.reset(token)


def _compiled(body: Call) -> Call:
    # Each thread caches traces by the function's address, which a later function may reuse.
    return partial(stock.compile(body), _MARKER, next(_serials))


def _is_placeholder(marker: mx.array) -> bool:
    try:
        marker.item()
    except (ValueError, RuntimeError):
        return True
    return False


def _tracing_without_shapes() -> bool:
    """Only a shapeless trace broadcasts two arrays whose shapes are equal."""
    graph = io.StringIO()
    mx.export_to_dot(graph, mx.add(_MARKER, _MARKER))
    return "Broadcast" in graph.getvalue()


def _with_rules(forward: Call, fallback: Call) -> Call:
    """`forward`, whose derivatives and batched form are those of `fallback`."""
    function = mx.custom_function(forward)

    def varying(primals: Sequence[mx.array], chosen: list[int]) -> Call:
        def call(*values: mx.array) -> Sequence[mx.array]:
            given = dict(zip(chosen, values, strict=True))
            return fallback(*(given.get(index, fixed) for index, fixed in enumerate(primals)))

        return call

    @function.vjp
    def vjp(primals: Sequence[mx.array], cotangents: Any, outputs: Any) -> tuple[mx.array, ...]:
        floats = [i for i, a in enumerate(primals) if mx.issubdtype(a.dtype, mx.floating)]
        _, found = mx.vjp(varying(primals, floats), [primals[i] for i in floats], list(cotangents))
        gradients = dict(zip(floats, found, strict=True))
        # MLX needs an array for every input, packed integers included.
        return tuple(gradients.get(i, mx.zeros_like(a)) for i, a in enumerate(primals))

    @function.jvp
    def jvp(primals: Sequence[mx.array], tangents: Sequence[mx.array | None]) -> Any:
        moving = [i for i, tangent in enumerate(tangents) if tangent is not None]
        call = varying(primals, moving)
        return mx.jvp(call, [primals[i] for i in moving], [tangents[i] for i in moving])[1]

    @function.vmap
    def vmap(inputs: Sequence[mx.array], axes: Sequence[int | None]) -> Any:
        outputs = mx.vmap(fallback, in_axes=tuple(axes))(*inputs)
        return outputs, [0] * len(outputs)

    return function
