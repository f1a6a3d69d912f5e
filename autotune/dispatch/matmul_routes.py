"""Makes the routes of products: for a weight as stored or as a view, forward and backward."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import mlx.core as mx

from autotune.dispatch import dispatcher, prompt_head
from autotune.dispatch import matmul_reading as reading
from autotune.dispatch.route import BackwardOnly, Route, Tally
from autotune.dispatch.table import Table
from autotune.dispatch.transforms import Guarded
from autotune.families.family import Plan
from autotune.ops.formats import Quantization
from autotune.ops.matmul import calls, expression
from autotune.ops.matmul.operands import Operands, unflatten
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import LARGEST_EXACT_M

routes = dispatcher.routes
NOT_ARRAYS = Route(dispatcher.tally(calls.NOT_ARRAYS))
UNKNOWN_ARGUMENT = dispatcher.tally("the call has an argument that this release does not know")
_UNCOUNTED = Route(Tally())


def learn(
    key: tuple[Any, ...],
    x: Any,
    others: Sequence[Any],
    addend: Any,
    transposed: bool,
    reader: reading.Reader,
    *arguments: Any,
) -> Route:
    """The route for a call whose key has not been seen.

    Args:
        key: Only its first item depends on M.
        x: The left operand, which is stored KxM if `transposed`.
        others: The call's arrays but for `x` and the `addend`, the right operand first.
    """
    if not isinstance(x, mx.array) or not isinstance(others[0], mx.array):
        return NOT_ARRAYS
    shape = x.shape
    if transposed:
        m, fixed = prod(shape[-1:]), shape[:-1]
    elif others[0].ndim > 2:
        m, fixed = prod(shape[-2:-1]), (shape[:-2], shape[-1:], x.ndim)
    else:
        m, fixed = prod(shape[:-1]), shape[-1:]
    if m > 1 and dispatcher.counting and prompt_head.is_being_called():
        return _UNCOUNTED
    size_range = m if m <= LARGEST_EXACT_M else -(m - 1).bit_length()
    ranged = (key[1:], size_range, fixed, addend is None)
    if route := dispatcher.recall(key, ranged):
        return route
    added = _kind(addend)
    if added and added[0][:-1] == shape[:-1] and not transposed:
        added = (added[0][-1:], added[1], x.ndim, "as many rows as x")
    full = (ranged, x.dtype, added, *map(_kind, others))
    return dispatcher.learn_short(key, ranged, full, _route, reader, *arguments)


def exact_route(
    operands: Operands,
    layout: str,
    packing: Quantization | None = None,
    activation: str | None = None,
) -> Route:
    """The route of operands whose layout is known, which is "nt" or "nn"."""
    x, addend = operands.x, operands.residual
    others = (*operands.weights[0], operands.x_low)
    if not all(isinstance(array, mx.array) for array in (x, *operands.arrays)):
        return NOT_ARRAYS
    kinds = tuple(map(_kind, others))
    key = ((x.shape, _kind(addend)), x.dtype, kinds, layout, packing, activation)
    return routes.get(key) or learn(
        key, x, others, addend, False, reading.exact, operands, layout, packing, activation
    )


def _kind(array: Any) -> tuple[Any, ...] | None:
    return (array.shape, array.dtype) if isinstance(array, mx.array) else None


def _route(reader: reading.Reader, *arguments: Any) -> Route:
    found = reader(dispatcher.active_table(), *arguments)
    assert found.problem is not None
    build = _leave if found.ambiguous else _launch_view if found.flip else _launch
    return dispatcher.route(found.problem, build)


def _leave(route: Route, known: Table) -> None:
    pass


def _launch_view(route: Route, known: Table) -> None:
    _launch(route, known, view=True)


def _launch(route: Route, known: Table, view: bool = False) -> None:
    """With `view`, calls give the weight as a transposed view of the matrix that the plan takes."""
    problem = route.problem
    assert isinstance(problem, Matmul)
    plan, reverse = known.plan(problem), problem.backward
    if known.backend is None or not (plan or (reverse and known.has_winners([reverse]))):
        return
    posed = replace(problem, layout=problem.layout[0] + "n") if view else problem
    stored = _stored if view else lambda operands: operands

    def pullback(primals: Sequence[mx.array], cotangents: Sequence[mx.array]) -> mx.array | None:
        # MLX's own gradients are counted only for `run` and recordings.
        if reverse is None or not (dispatcher.counting or known.has_winners([reverse])):
            return None
        weight = stored(unflatten(posed, primals)).weights[0]._replace(bias=None)
        operands = Operands(cotangents[0], (weight,))
        found = exact_route(operands, reverse.layout, reverse.quantization)
        outputs = found.call(None, *operands.arrays)
        return outputs[0] if outputs else None

    if plan:
        tuned: Plan = plan
        route.launch(Guarded(posed, lambda o: tuned(stored(o)), known.backend.target, pullback))
    else:
        forward = BackwardOnly(
            posed, lambda o: expression.evaluate(posed, o), known.backend.target, pullback
        )
        forward.tally = route.tally
        route.launch(forward)


def _stored(operands: Operands) -> Operands:
    """Transposing a transposed view gives the stored matrix back, with no copy."""
    weight = operands.weights[0]
    return operands._replace(weights=(weight._replace(values=mx.swapaxes(weight.values, -1, -2)),))
