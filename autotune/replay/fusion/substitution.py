"""Answers a step's calls with winners, as its Python runs for the second time."""

from collections.abc import Iterator, Sequence

import mlx.core as mx

from autotune import backends, stock
from autotune.dispatch import dispatcher
from autotune.errors import AutotuneError
from autotune.families import legality, registry
from autotune.ops import registry as operations
from autotune.ops.operation import Call
from autotune.ops.problem import Problem
from autotune.replay.fusion.graph import Node, Site
from autotune.replay.fusion.intercept import VIEW, Invocation
from autotune.replay.fusion.rule import Fusion

_PLAIN = (bool, int, float, str)


class Diverged(Exception):
    """The step did not make the calls that it made the first time."""


class Substitution:
    """One run of a step."""

    def __init__(self, sites: Sequence[Site], fusions: Sequence[Fusion]) -> None:
        self._sites = iter(sites)
        self._chosen = _choose(fusions)
        self._replaced = {node for fusion, _ in self._chosen.values() for node in fusion.replaces}
        # Each is a handle of our own, which the model's `+=` cannot point elsewhere.
        self._values: dict[Node, mx.array] = {}

    def answer(self, call: Invocation) -> mx.array:
        site, arrays = next(self._sites, None), call.arrays
        if site is None or (site.function, site.operands.keys()) != (call.function, arrays.keys()):
            raise Diverged
        # A longer buffer may bring a window with it.
        if any(
            type(v) in _PLAIN and v != call.arguments[name] for name, v in site.settings.items()
        ):
            raise Diverged
        for name, node in site.operands.items():
            if node.site is None and node in self._chosen:
                # No intercepted call made it, so that its winner's output goes in here.
                if node not in self._values:
                    self._launch(*self._chosen[node])
                call = call.replacing(arrays[name], self._value(node))
            if node not in self._values:
                self._values[node] = arrays[name].__copy__()
        if site.result is None:
            return call.stock()
        if site.result not in self._chosen:
            self._values[site.result] = self._alone(site, call)
        elif site.result not in self._values:
            self._launch(*self._chosen[site.result])
        return self._values[site.result].__copy__()

    def finish(self) -> None:
        if next(self._sites, None):
            raise Diverged

    def _launch(self, fusion: Fusion, plan: Call) -> None:
        arrays = [self._value(a) if isinstance(a, Node) else a for a in fusion.arrays]
        self._values.update(zip(fusion.outputs, plan(*arrays), strict=True))

    def _value(self, node: Node) -> mx.array:
        array = self._values.get(node)
        if array is None or (tuple(array.shape), array.dtype) != (node.shape, node.dtype):
            raise Diverged
        return array

    def _alone(self, site: Site, call: Invocation) -> mx.array:
        """A call that ends no fusion."""
        if site.function == "rms_norm" and "weight" in site.fixed:
            return stock.rms_norm(call.arguments["x"], site.fixed["weight"], call.arguments["eps"])
        if site.function == VIEW and site.result:
            sources = [node for node in _in_the_same_order(site.result) if node in self._values]
            if sources:
                return self._values[sources[-1]].reshape(call.stock().shape)
        tuned = None if site.result in self._replaced else _through_its_operation(call)
        return call.stock() if tuned is None else tuned


def _choose(fusions: Sequence[Fusion]) -> dict[Node, tuple[Fusion, Call]]:
    """Of each set of rivals, the first that has a winner, by each of its outputs.

    A rival ahead of it is counted as a miss, so that a recording asks for it, if it is the first
    that any family could run.
    """
    table = dispatcher.current_table()
    served = {problem: _is_served(problem) for problem in {fusion.problem for fusion in fusions}}
    chosen: dict[Node, tuple[Fusion, Call]] = {}
    taken: set[Node] = set()
    asked: set[Node] = set()
    for fusion in fusions:
        problem = fusion.problem
        if not taken.isdisjoint(fusion.replaces):
            continue
        first = served[problem] and asked.isdisjoint(fusion.replaces)
        alone = len(fusion.replaces) == 1 and not problem.parts
        if first or alone or table.choose(problem).tuned:
            asked |= fusion.replaces
            if plan := dispatcher.plan(problem):
                taken |= fusion.replaces
                chosen |= dict.fromkeys(fusion.outputs, (fusion, plan))
    return chosen


def _in_the_same_order(view: Node) -> Iterator[Node]:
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
        return view.kind == "Reshape"
    moved = [axis for axis in view.arguments[0] if view.inputs[0].shape[axis] != 1]
    return moved == sorted(moved)


def _undoes(outer: Node, inner: Node) -> bool:
    return all(inner.arguments[0][axis] == i for i, axis in enumerate(outer.arguments[0]))


def _is_served(problem: Problem) -> bool:
    backend = dispatcher.current_table().backend or backends.current()
    families = registry.serving(backend.name, problem.operation).values()
    return not all(legality.refusal(family, problem, backend) for family in families)


def _through_its_operation(call: Invocation) -> mx.array | None:
    """The winner's output, for a function that an operation reads by itself."""
    for operation in operations.every().values():
        for function in operation.functions:
            if function.name == call.function:
                try:
                    problem, arrays = function.read(*call.positional, **call.keywords)
                except AutotuneError as error:
                    dispatcher.tally(str(error)).fallback += 1
                    return None
                plan = dispatcher.plan(problem)
                return plan(*arrays)[0] if plan else None
    return None
