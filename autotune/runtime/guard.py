"""Makes a launch plan cheap to call, and as safe under every transform as the stock call."""

import io
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from itertools import count
from typing import Any

import mlx.core as mx

from autotune import expression, stock
from autotune.errors import AutotuneError
from autotune.families.family import Plan
from autotune.operands import unflatten
from autotune.problem import Problem
from autotune.runtime import matching

# Takes `Operands.arrays`, and returns the outputs.
Call = Callable[..., Sequence[mx.array]]

_MARKER = mx.array(0)
_serials = count()
_joining = ContextVar("joining", default=False)


def stock_call(problem: Problem) -> Call:
    """The problem in stock MLX. A plain product costs the host no more than a program's own."""
    if not problem.plain or problem.extended or problem.layout[0] == "t":
        return lambda *arrays: expression.evaluate(problem, unflatten(problem, arrays))
    if packing := problem.quantization:
        product = partial(
            stock.quantized_matmul, transpose=problem.layout == "nt", **packing.keywords
        )
        return lambda *arrays: [product(*arrays)]
    return lambda x, w: [stock.matmul(x, expression.oriented(w, problem.layout[1]))]


def guarded(problem: Problem, plan: Plan, target: mx.DeviceType) -> Call:
    """The plan behind `mx.compile`, which replays its graph without running any Python.

    MLX runs `body` in two ways. For ordinary arrays it traces it once on placeholders, and no
    transform ever sees that graph, so the bare plan will do. For the arrays of an outer compile,
    grad or vmap it runs it inline on every call, and the plan then needs its rules.

    A call off the `target` device, or whose arrays do not pose the problem, gets no outputs. MLX
    traces again for any new shape, dtype or default stream, so these checks cost nothing per call.
    """
    fallback = stock_call(problem)

    def bare(*arrays: mx.array) -> Sequence[mx.array]:
        return plan(unflatten(problem, arrays))

    with_rules = _with_rules(bare, fallback)

    def body(marker: mx.array, serial: int, *arrays: mx.array) -> Sequence[mx.array]:
        if mx.default_device().type != target or not _poses(problem, arrays):
            return ()
        if _joining.get() or _is_placeholder(marker):
            return bare(*arrays)
        # A plan is made for fixed shapes, and a shapeless trace is replayed with others.
        return fallback(*arrays) if _tracing_without_shapes() else with_rules(*arrays)

    return _compiled(body)


def joined(function: Call) -> Call:
    """A function that makes guarded calls, as one compiled call in which their plans are bare.

    That is safe only where no transform sees the graph, so anywhere else it gives no outputs.
    """

    def body(marker: mx.array, serial: int, *arrays: mx.array) -> Sequence[mx.array]:
        if not _is_placeholder(marker):
            return ()
        token = _joining.set(True)
        try:
            return function(*arrays)
        finally:
            _joining.reset(token)

    return _compiled(body)


def _compiled(body: Call) -> Call:
    # Each thread caches traces by the function's address, which a later function may reuse.
    return partial(stock.compile(body), _MARKER, next(_serials))


def _poses(problem: Problem, arrays: Sequence[mx.array]) -> bool:
    attributes = problem.layout, problem.quantization, problem.epilogue.activation
    try:
        return matching.read(unflatten(problem, arrays), *attributes).key == problem.key
    except AutotuneError:
        return False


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
