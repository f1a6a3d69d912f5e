"""Chooses among a graph's fusions, and puts each winner's launch in place of what it replaces."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from autotune import backends
from autotune.backends.backend import Backend
from autotune.compiler.graph import ITEM, LAUNCH, Graph, Node, ordered
from autotune.compiler.passes import post_norm, rowwise, rules, unsorting
from autotune.compiler.passes.rules import Fusion, Rule
from autotune.compiler.passes.simplify import reshaped
from autotune.dispatch import dispatcher
from autotune.families import legality, registry
from autotune.ops.operation import Call
from autotune.ops.problem import Problem
from autotune.ops.rowwise.problem import Rowwise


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
        unfused: Those of them whose operations are counted under other problems too.
    """

    graph: Graph
    tuned: Counter[Problem]
    missed: Counter[Problem]
    unfused: Collection[Problem] = ()

    def lacking(self) -> "Fused":
        """Keep only the missed fusions, for a function whose own calls are counted as it runs."""
        return replace(
            self, tuned=Counter(), missed=Counter({p: self.missed[p] for p in self.unfused})
        )

    def count(self, launched: bool = True) -> None:
        """Add one run to the dispatcher's counts. If not `launched`, MLX ran all of it."""
        for problem, calls in self.missed.items():
            tally = dispatcher.tally(problem)
            tally.fallback += calls
            tally.unfused += calls * (problem in self.unfused)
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
        mixers,
        products,
        rope,
        router,
        shared_experts,
    )

    modules = mixers, router, shared_experts, products, rope, experts, attention, gated_delta
    return tuple(each.fusions for each in modules)


def fuse(graph: Graph, found_by: Sequence[Rule], barred: Collection[Problem] = ()) -> Fused:
    """Put each winner's launch in place. Rows stay sorted by expert unless unsorted ones win."""
    unsorted = unsorting.unsorted(graph)
    fused = _fuse(unsorted, found_by, barred)
    if unsorted is graph or not fused.graph.of_kind(*unsorting.GATHERS):
        return fused
    return replace(_fuse(graph, found_by, barred), missed=fused.missed)


def _fuse(graph: Graph, found_by: Sequence[Rule], barred: Collection[Problem]) -> Fused:
    """Put in the winners of these rules, and then those for what is left between their launches."""
    found = [fusion for rule in found_by for fusion in rule(graph)]
    winners, tuned, missed = choose(graph, [lambda _: found], barred)
    fused, between = _with_launches(graph, winners), _rules_between_launches()
    winners, also_tuned, also_missed = choose(fused, between, barred)
    if missed:
        # Ask only for what will still be left once the missed problems have winners.
        wished, _, _ = choose(graph, [lambda _: found], barred, is_served)
        _, _, also_missed = choose(_with_launches(graph, wished), between, barred)
    unfused = {f.problem for f in found if missed and len(f.replaces) > 1} & missed.keys()
    return Fused(_with_launches(fused, winners), tuned + also_tuned, missed + also_missed, unfused)


def _rules_between_launches() -> tuple[Rule, ...]:
    served = registry.serving(_backend().name, Rowwise.operation)
    return (rowwise.fusions, post_norm.fusions) if served else (post_norm.fusions,)


def choose(
    graph: Graph,
    found_by: Iterable[Rule],
    barred: Collection[Problem],
    plan_of: Callable[[Problem], Any] | None = None,
) -> tuple[dict[Node, Winner], Counter[Problem], Counter[Problem]]:
    """Give the winners by their outputs, and the counts of `Fused`.

    Of each set of rivals, the first that has a winner and is not `barred` is launched.
    So that a recording asks for them, two kinds of rival ahead of it are counted as missed: the
    first that any family could run, and the first reading of one operation by itself.
    """
    plan, served = cache(plan_of or dispatcher.plan), cache(is_served)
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


def _backend() -> Backend:
    return dispatcher.current_table().backend or backends.current()


def is_served(problem: Problem) -> bool:
    """Say whether any family could run the problem on this device."""
    backend = _backend()
    families = registry.serving(backend.name, problem.operation).values()
    return not all(legality.why_unsupported(family, problem, backend) for family in families)


def _waits_for_itself(graph: Graph, fusion: Fusion) -> bool:
    """Say whether an operand comes from an output, as when two rotations are in two layers."""
    if len(fusion.outputs) == 1:
        return False
    positions = rules.positions(graph)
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
            changed = node.kind == "Reshape" and inputs != node.inputs
            return reshaped(inputs[0], node.shape) if changed else node.with_inputs(inputs)
        outputs = winner.fusion.outputs
        if len(outputs) == 1:
            shape = winner.fusion.shape or node.shape
            return reshaped(Node(LAUNCH, shape, node.dtype, inputs, winner), node.shape)
        if winner.fusion not in launches:
            forms = tuple([(each.shape, each.dtype) for each in outputs])
            launches[winner.fusion] = Node(LAUNCH, forms, None, inputs, winner)  # type: ignore[arg-type]
        return Node(ITEM, node.shape, node.dtype, (launches[winner.fusion],), outputs.index(node))

    return graph.rewrite(make, sources) if winners else graph
