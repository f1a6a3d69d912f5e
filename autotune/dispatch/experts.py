"""Drop-in forms of MLX's expert products. Each builds its key in line: this is the hot path."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from autotune import stock
from autotune.dispatch import dispatcher
from autotune.dispatch.matmul_routes import UNKNOWN_ARGUMENT
from autotune.dispatch.route import BackwardOnly, Route
from autotune.dispatch.table import Table
from autotune.dispatch.transforms import Guarded
from autotune.ops.experts import calls, expression, layout
from autotune.ops.experts.problem import ExpertProduct

routes = dispatcher.routes
# For a call with an argument that a later MLX has added.
_UNKNOWN = Route(UNKNOWN_ARGUMENT)


def tuned_gather_qmm(
    x: mx.array,
    w: mx.array,
    /,
    scales: mx.array,
    biases: mx.array | None = None,
    lhs_indices: mx.array | None = None,
    rhs_indices: mx.array | None = None,
    transpose: bool = True,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    global_scale: mx.array | None = None,
    *more: Any,
    sorted_indices: bool = False,
    stream: Any = None,
    **others: Any,
) -> mx.array:
    """`mx.gather_qmm`, through the winner for this shape and format if there is one."""
    given = (x, w, scales, biases, lhs_indices, rhs_indices)
    settings = (transpose, group_size, bits, mode)
    try:
        types = (*map(type, given), type(global_scale), type(sorted_indices))
        key = (x.shape, w.shape, x.dtype, scales.dtype, types, settings, sorted_indices)
        key += (rhs_indices.shape, rhs_indices.dtype)  # type: ignore[assignment, union-attr]
        route = routes.get(key)
    except (AttributeError, TypeError):
        dispatcher.tally(calls.NO_ARRAYS).fallback += 1
    else:
        if more or others:
            route = _UNKNOWN
        elif route is None:
            route = dispatcher.learn(
                key, _read_qmm, *given, *settings, global_scale, sorted_indices
            )
        weight = (w, scales) if biases is None else (w, scales, biases)
        if outputs := route.call(stream, x, *weight, rhs_indices):
            return outputs[0]
    return stock.gather_qmm(
        *given,
        *settings,
        global_scale,
        *more,
        sorted_indices=sorted_indices,
        stream=stream,
        **others,
    )


def tuned_gather_mm(
    a: mx.array,
    b: mx.array,
    /,
    lhs_indices: mx.array | None = None,
    rhs_indices: mx.array | None = None,
    *more: Any,
    sorted_indices: bool = False,
    stream: Any = None,
    **others: Any,
) -> mx.array:
    """`mx.gather_mm`, through the winner for this shape if there is one.

    Kernels read weights that are stored as (experts, N, K), so pass `w.swapaxes(-1, -2)` as `b`,
    made at the call, as mlx-lm does. Any other `b` is left to MLX, and never copied.
    """
    given = (a, b, lhs_indices, rhs_indices)
    try:
        types = (*map(type, given), type(sorted_indices))
        key = (a.shape, b.shape, a.dtype, b.dtype, types, sorted_indices)
        key += (rhs_indices.shape, rhs_indices.dtype)  # type: ignore[assignment, union-attr]
        route = routes.get(key)
    except (AttributeError, TypeError):
        dispatcher.tally(calls.NO_ARRAYS).fallback += 1
    else:
        route = _UNKNOWN if more or others else route
        route = route or dispatcher.learn(key, calls.dense_problem, *given, sorted_indices)
        # Looking at the layout takes microseconds, so it waits until something depends on it.
        if route.problem is None or not (route.run or dispatcher.counting):
            route.tally.fallback += 1
        elif reason := layout.why_illegal(b, swapped=True):
            dispatcher.tally(reason).fallback += 1
        elif outputs := route.call(stream, a, b.swapaxes(-1, -2), rhs_indices):
            return outputs[0]
    return stock.gather_mm(*given, *more, sorted_indices=sorted_indices, stream=stream, **others)


def _read_qmm(*arguments: Any) -> Route:
    problem, _ = calls.read_gather_qmm(*arguments[:-1], sorted_indices=arguments[-1])
    return dispatcher.route(problem, _launch)


def _launch(route: Route, known: Table) -> None:
    """The winner, with a rule that dispatches the gradient of sorted rows too."""
    problem = route.problem
    assert isinstance(problem, ExpertProduct)
    plan, reverse = known.plan(problem), problem.backward
    if known.backend is None or not (plan or (reverse and known.has_winners([reverse]))):
        return

    def pullback(primals: Sequence[mx.array], cotangents: Sequence[mx.array]) -> mx.array | None:
        # MLX's own gradients are counted only for `run` and recordings.
        if reverse is None or not (dispatcher.counting or known.has_winners([reverse])):
            return None
        x, *others = primals
        found = dispatcher.route(reverse.at(others[-1].size), _launch)
        outputs = found.call(None, cotangents[0], *others)
        return outputs[0].reshape(x.shape) if outputs else None

    if plan:
        route.launch(Guarded(problem, plan, known.backend.target, pullback))
    else:
        call = expression.stock_call(problem)
        forward = BackwardOnly(
            problem, lambda o: [*call(*o.arrays)], known.backend.target, pullback
        )
        forward.tally = route.tally
        route.launch(forward)


HOOKS = {"gather_qmm": tuned_gather_qmm, "gather_mm": tuned_gather_mm}
