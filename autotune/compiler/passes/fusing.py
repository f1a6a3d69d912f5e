"""Chooses among a graph's fusions, and puts each winner's launch in place of what it replaces."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from autotune import backends
from autotune.compiler.graph import ITEM, LAUNCH, Graph, Node, ordered
from autotune.compiler.passes import rules
from autotune.compiler.passes.rules import Fusion, Rule
from autotune.dispatch import dispatcher
from autotune.families import legality, registry
from autotune.ops.operation import Call
from autotune.ops.problem import Problem


class Winner(NamedTuple):
    """The `arguments` of a launch's node."""

    fusion: Fusion
    plan: Call


@dataclass(frozen=True, slots=True)
class Fused:
    """A graph with its winners in place.

    Attributes:
        tuned: How many launches there are of each problem.
        missed: How often each problem would have been launched, if it had a winner.
    """

    graph: Graph
    tuned: Counter[Problem]
    missed: Counter[Problem]

    def count(self, launched: bool = True) -> None:
        """Add one run to the dispatcher's counts. If not `launched`, MLX ran all of it."""
        for problem, calls in self.missed.items():
            dispatcher.tally(problem).fallback += calls
        for problem, calls in self.tuned.items():
            tally = dispatcher.tally(problem)
            tally.tuned += calls * launched
            tally.fallback += calls * (not launched)


def general_rules() -> tuple[Rule, ...]:
    """List the rules for any graph. They load `mlx.nn`, which importing this module must not."""
    from autotune.compiler.passes import (
        attention,
        experts,
        gated_delta,
        post_norm,
        products,
        rope,
        router,
    )

    modules = router, products, rope, experts, post_norm, attention, gated_delta
    return tuple(each.fusions for each in modules)


def fuse(graph: Graph, found_by: Iterable[Rule], barred: Collection[Problem] = ()) -> Fused:
    winners, tuned, missed = choose(graph, found_by, barred)
    return Fused(_with_launches(graph, winners) if winners else graph, tuned, missed)


def choose(
    graph: Graph, found_by: Iterable[Rule], barred: Collection[Problem]
) -> tuple[dict[Node, Winner], Counter[Problem], Counter[Problem]]:
    """Give the winners by their outputs, and the counts of `Fused`.

    Of each set of rivals, the first that has a winner and is not `barred` is launched.
    So that a recording asks for them, two kinds of rival ahead of it are counted as missed: the
    first that any family could run, and the first reading of one operation by itself.
    """
    plan, served = cache(dispatcher.plan), cache(is_served)
    winners: dict[Node, Winner] = {}
    taken: set[Node] = set()
    asked: set[Node] = set()
    singles: set[frozenset[Node]] = set()
    tuned, missed = Counter[Problem](), Counter[Problem]()
    for fusion in (fusion for rule in found_by for fusion in rule(graph)):
        replaces = fusion.replaces
        problem = taken.isdisjoint(replaces) and fusion.problem
        if not problem or _waits_for_itself(graph, fusion):
            continue
        if problem not in barred and (call := plan(problem)):
            taken |= replaces
            winners |= dict.fromkeys(fusion.outputs, Winner(fusion, call))
            tuned[problem] += 1
        elif len(replaces) == 1 and not problem.parts:
            if replaces not in singles:
                singles.add(replaces)
                missed[problem] += 1
        elif asked.isdisjoint(replaces) and served(problem):
            asked |= replaces
            missed[problem] += 1
    return winners, tuned, missed


def is_served(problem: Problem) -> bool:
    """Say whether any family could run the problem on this device."""
    backend = dispatcher.current_table().backend or backends.current()
    families = registry.serving(backend.name, problem.operation).values()
    return not all(legality.why_unsupported(family, problem, backend) for family in families)


@rules.once
def _positions(graph: Graph) -> dict[Node, int]:
    return {node: index for index, node in enumerate(graph.nodes)}


def _waits_for_itself(graph: Graph, fusion: Fusion) -> bool:
    """Say whether an operand comes from an output, as when two rotations are in two layers."""
    if len(fusion.outputs) == 1:
        return False
    positions = _positions(graph)
    first = min(positions[node] for node in fusion.outputs if node in positions)
    later = [node for node in fusion.operands if positions.get(node, -1) >= first]
    between = ordered(later, lambda node: node.inputs if positions.get(node, -1) > first else ())
    return not set(between).isdisjoint(fusion.outputs)


def _with_launches(graph: Graph, winners: dict[Node, Winner]) -> Graph:
    launches: dict[Fusion, Node] = {}

    def sources(node: Node) -> Sequence[Node]:
        return winners[node].fusion.operands if node in winners else node.inputs

    def make(node: Node, inputs: tuple[Node, ...]) -> Node:
        if (winner := winners.get(node)) is None:
            return node.with_inputs(inputs)
        outputs = winner.fusion.outputs
        if len(outputs) == 1:
            return Node(LAUNCH, node.shape, node.dtype, inputs, winner)
        if winner.fusion not in launches:
            forms = tuple([(each.shape, each.dtype) for each in outputs])
            launches[winner.fusion] = Node(LAUNCH, forms, None, inputs, winner)  # type: ignore[arg-type]
        return Node(ITEM, node.shape, node.dtype, (launches[winner.fusion],), outputs.index(node))

    return graph.rewrite(make, sources)
