"""Which of a step's fusions are launched, and what answers a call that ends none."""

from collections.abc import Iterator, Sequence
from functools import cache

import mlx.core as mx

from autotune import backends
from autotune.compiler.graph import Node
from autotune.compiler.intercept import Invocation
from autotune.compiler.rule import Fusion
from autotune.dispatch import dispatcher
from autotune.errors import AutotuneError
from autotune.families import legality, registry
from autotune.ops import registry as operations
from autotune.ops.operation import Call
from autotune.ops.problem import Problem

# By each of its outputs: a fusion, and its winner's plan.
Chosen = dict[Node, tuple[Fusion, Call]]
_RESHAPES = ("Reshape", "ExpandDims", "Squeeze", "Flatten", "Unflatten")


def choose(fusions: Sequence[Fusion]) -> Chosen:
    """Of each set of rivals, the first that has a winner, by each of its outputs.

    A rival ahead of it is counted as a miss, so that a recording asks for it, if it is the first
    that any family could run.
    """
    table = dispatcher.current_table()
    is_served = cache(_is_served)
    chosen: Chosen = {}
    taken: set[Node] = set()
    asked: set[Node] = set()
    for fusion in fusions:
        problem = fusion.problem
        if not taken.isdisjoint(fusion.replaces):
            continue
        first = asked.isdisjoint(fusion.replaces) and is_served(problem)
        alone = len(fusion.replaces) == 1 and not problem.parts
        if first or alone or table.choose(problem).tuned:
            asked |= fusion.replaces
            if plan := dispatcher.plan(problem):
                taken |= fusion.replaces
                chosen |= dict.fromkeys(fusion.outputs, (fusion, plan))
    return chosen


def in_the_same_order(view: Node) -> Iterator[Node]:
    """The arrays that some views in a row only reshape, as a transposition does at one token.

    A view launches nothing, but the host pays for each at every replay.
    """
    while True:
        inner = view.inputs[0] if view.inputs else view
        if _keeps_order(view):
            view = inner
        elif view.kind == inner.kind == "Transpose" and _undoes(view, inner):
            view = inner.inputs[0]
        else:
            return
        yield view


def _keeps_order(view: Node) -> bool:
    if view.kind != "Transpose":
        return view.kind in _RESHAPES
    moved = [axis for axis in view.arguments[0] if view.inputs[0].shape[axis] != 1]
    return moved == sorted(moved)


def _undoes(outer: Node, inner: Node) -> bool:
    return all(inner.arguments[0][axis] == i for i, axis in enumerate(outer.arguments[0]))


def _is_served(problem: Problem) -> bool:
    backend = dispatcher.current_table().backend or backends.current()
    families = registry.serving(backend.name, problem.operation).values()
    return not all(legality.why_unsupported(family, problem, backend) for family in families)


def alone(call: Invocation) -> mx.array:
    """By its winner, for a function that an operation reads by itself, and otherwise by MLX."""
    for operation in operations.every().values():
        for function in operation.functions:
            if function.name.endswith(f".{call.function}") and operation.name == "experts":
                try:
                    arrays, (settings, *_) = function.bind(*call.positional, **call.keywords)
                    if function.is_view:
                        settings = (*settings[:-1], function.is_view(arrays[1], None))
                    problem, arrays = function.read(*arrays, *settings)
                except AttributeError:
                    return call.stock()
                except AutotuneError as error:
                    dispatcher.tally(str(error)).fallback += 1
                    return call.stock()
                plan = dispatcher.plan(problem)
                return plan(*arrays)[0] if plan else call.stock()
    return call.stock()
