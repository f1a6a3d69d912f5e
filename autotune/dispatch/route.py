"""The one path from a call of any operation's function to its winner, or back to the function.

A model makes hundreds of calls a step, so a known call costs one `Function.bind` and one look-up.
The call is read in full only when its key is new, and when MLX traces a winner for a new shape.
"""

import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from types import FrameType
from typing import Any, NamedTuple

import mlx.core as mx

from autotune.dispatch import dispatcher, probes, transforms
from autotune.dispatch.state import Tally
from autotune.dispatch.table import Choice, Table
from autotune.errors import AutotuneError
from autotune.ops import registry as operations
from autotune.ops.operation import Arrays, Function, Key, ProblemCall, Settings, unknown_layout
from autotune.ops.problem import Problem

ODD_ARGUMENTS = "the call has arguments that no kernel takes"
# What `bind` raises for arguments of the wrong kind.
MISFITS = (AttributeError, IndexError, TypeError, ValueError)
_MOST_ROUTES = 2048
# MLX keeps a trace for each shape, with its own copy of the kernel, and searches them one by one.
_MOST_TRACES = 32
# Only a vocabulary head is called straight from these methods, and not from a block.
_MODELS = ("Model.__call__", "TextModel.__call__", "LanguageModel.__call__")
# The functions of mlx_lm.generate that call a model for its cache alone.
_PREFILLS = ("generate_step", "_prefill", "prompt")


@dataclass(slots=True, eq=False)
class Route:
    """The cached decision for the calls of one kind.

    Attributes:
        by_layout: Whether the weight's layout should be looked up, and may lead to another route.
        run: Takes a call's arrays, and gives its result or None. Without it, calls fall back.
        misses: How many have fallen back.
    """

    tally: Tally
    by_layout: bool = False
    run: Callable[..., Any] | None = None
    misses: int = 0


class Reading(NamedTuple):
    """The problem that a call is read as, with the settings that give that reading."""

    problem: Problem
    operands: Sequence[mx.array]
    settings: Settings
    choice: Choice
    # The problems of both layouts of the weight, where the call does not state one.
    layouts: tuple[Problem, ...] = ()
    ambiguous: bool = False


def server(function: Function) -> Callable[..., Any]:
    """Make the function that counts a call, and gives its winner's result or None.

    That takes what `function.bind` gave, or None if it raised one of `MISFITS`. It may also be
    given the key's route, and the layer that holds the call's weight.
    """
    routes, is_view = dispatcher.routes[function], function.is_view or unknown_layout
    odd = Route(dispatcher.tally(ODD_ARGUMENTS))

    def serve(bound: Any, route: Route | None = None, layer: object = None) -> Any:
        if probes.capturing.get():
            return None
        try:
            arrays, key = bound
            route = route or routes.get(key)
        except TypeError:
            route = odd
        route = route or _learn(function, arrays, key)
        if route.by_layout and (view := is_view(arrays[1], layer)) is not None:
            key = ((*key[0][:-1], view), *key[1:])
            route = routes.get(key) or _learn(function, arrays, key)
        if (run := route.run) is not None:
            try:
                if (result := run(*arrays)) is not None:
                    route.tally.tuned += 1
                    return result
            except ValueError:
                # `mx.compile` refuses an operand that is not an array, which MLX's call may take.
                if all(array is None or isinstance(array, mx.array) for array in arrays):
                    raise
        route.tally.fallback += 1
        return None

    return serve


def read(function: Function, table: Table, arrays: Arrays, settings: Settings) -> Reading:
    """Read a call as a problem. Where its weight's layout is unknown, take the one that is tuned.

    Raises:
        AutotuneError: With the reason, if the call is of no problem.
    """

    def under(settings: Settings) -> Reading:
        problem, operands = function.read(*arrays, *settings)
        return Reading(problem, operands, settings, table.choose(problem))

    if function.is_view is None or settings[-1] is not None:
        return under(settings)
    # Models hold their weights as in `x @ w.T`, so an untuned call is counted as that.
    view = under((*settings[:-1], True))
    try:
        plain = under((*settings[:-1], False))
    except AutotuneError:
        return view._replace(layouts=(view.problem,))
    both = (view.problem, plain.problem)
    if view.choice.winner and plain.choice.winner:
        reason = "both layouts of b are tuned, and only transpose_b=True can tell which it has"
        return plain._replace(choice=Choice(reason), layouts=both, ambiguous=True)
    found, form = (plain, "row-major") if plain.choice.winner else (view, "a transposed view")
    if (choice := found.choice).winner:
        note = f"b is assumed to be {form}, the one layout tuned"
        choice = replace(choice, reason=f"{choice.reason}; {note}")
    return found._replace(choice=choice, layouts=both)


def _learn(function: Function, arrays: Arrays, key: Key) -> Route:
    """Find the route of a call whose key is not known.

    A key leaves out most shapes and dtypes, so only a call that fits its problem as it stands may
    decide the key's route. One that is refused, or is cast first, is kept under all of them.
    """
    routes = dispatcher.routes[function]
    kinds = (key, transforms.kinds(arrays))
    if route := routes.get(kinds):
        return route
    with dispatcher.lock:
        table = dispatcher.active_table()
        try:
            found = read(function, table, arrays, key[0])
        except AutotuneError as error:
            return _keep(routes, kinds, Route(dispatcher.tally(str(error))))
        problem = found.problem
        if dispatcher.counting and problem.step_tokens > 1 and _is_head_of_a_prompt():
            return Route(Tally())
        by_layout = bool(found.layouts) and function.is_view is not unknown_layout
        either_way = filter(None, (*found.layouts, *(p.backward for p in found.layouts)))
        by_layout = by_layout and (dispatcher.counting or table.serves_calls(either_way))
        shared = (problem.key, found.settings, found.ambiguous, by_layout)
        if (route := routes.get(shared)) is None:
            route = _keep(routes, shared, Route(dispatcher.tally(problem), by_layout))
            if not found.ambiguous:
                _launch(route, function, found.settings, problem, table)
        given = {array.dtype for array in arrays if array is not None}
        return _keep(routes, key if given == {a.dtype for a in found.operands} else kinds, route)


def _keep(routes: dict[Hashable, Route], key: Hashable, route: Route) -> Route:
    if len(routes) >= _MOST_ROUTES:
        routes.clear()
    routes[key] = route
    return route


def _launch(
    route: Route, function: Function, settings: Settings, problem: Problem, table: Table
) -> None:
    """Give a route its `run`, if a winner serves the problem's calls or their gradients."""
    key, plan = problem.key, table.plan(problem) if table.serves_calls([problem]) else None
    if table.backend is None or not (plan or table.serves_calls(filter(None, [problem.backward]))):
        return

    def identify(*arrays: Any) -> ProblemCall | None:
        try:
            found = function.read(*arrays, *settings)
        except AutotuneError:
            return None
        return found if found[0].key == key else None

    launch = transforms.flat(problem, plan) if plan else operations.of(problem).stock_call(problem)
    guarded = transforms.Guarded(launch, table.backend.target, identify, _pullback, function.form)

    def run(arrays: Arrays, transformed: bool) -> Any:
        if not (plan or transformed) or not (outputs := guarded.outputs(arrays, transformed)):
            return None
        if not plan:
            # This is stock's product, run here for its gradient's sake, so it counts as untuned.
            route.tally.tuned -= 1
            route.tally.fallback += 1
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    if function.form is None:
        _trace(route, run)
    elif problem.traceable:
        route.run = lambda *arrays: run(arrays, probes.is_traced(*arrays))
    else:
        # It was raced only as a plain call, and stock's gradient would need stock's call as well.
        route.run = lambda *arrays: None if probes.is_traced(*arrays) else run(arrays, False)


def _trace(route: Route, run: Callable[[Arrays, bool], Any]) -> None:
    """Put `run` behind `mx.compile`, and start afresh whenever that holds too many traces."""
    traces = count(1)

    def note_trace() -> None:
        if next(traces) == _MOST_TRACES:
            _trace(route, run)

    route.run = transforms.traced(run, note_trace)


def _pullback(problem: Problem, arrays: Arrays, cotangents: Arrays) -> Sequence[mx.array]:
    """Give the gradients of a call's first arrays by the backward problem's winner, or none."""
    reverse = problem.backward
    # MLX's own gradients are counted only for `run` and recordings.
    if not (reverse and (dispatcher.counting or dispatcher.active_table().serves_calls([reverse]))):
        return ()
    operation = operations.of(reverse)
    operands = operation.backward_arrays(arrays, cotangents)[: operation.signature.count(reverse)]
    routes, table = dispatcher.routes[_pullback], dispatcher.active_table()
    if (route := routes.get(reverse.key)) is None:
        route = _keep(routes, reverse.key, Route(dispatcher.tally(reverse)))
        if table.backend and table.serves_calls([reverse]) and (plan := table.plan(reverse)):
            _trace(route, transforms.guard(reverse, plan, table.backend.target).outputs)
    if not (outputs := route.run and route.run(*operands)):
        route.tally.fallback += 1
        return ()
    route.tally.tuned += 1
    return [output.reshape(array.shape) for output, array in zip(outputs, arrays, strict=False)]


def _is_head_of_a_prompt() -> bool:
    """Whether this call makes the logits that mlx-lm builds for a prompt, and drops unevaluated."""
    frame: FrameType | None = sys._getframe(1) if "mlx_lm.generate" in sys.modules else None
    in_model = False
    while frame is not None:
        module, code = str(frame.f_globals.get("__name__")), frame.f_code
        if module.startswith("mlx_lm.models."):
            if code.co_qualname not in _MODELS:
                return False
            in_model = True
        elif module == "mlx_lm.generate" and code.co_name != "_model_call":
            return in_model and code.co_name in _PREFILLS
        frame = frame.f_back
    return False
