"""Carries a fused step over to buffers of another capacity, without running the rules again."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache

from autotune.compiler.graph import LAUNCH, Graph, Node
from autotune.compiler.passes.fusing import Fused, Winner
from autotune.dispatch import dispatcher
from autotune.lm import cache_passes
from autotune.lm.standins import MASK, window_within
from autotune.ops.attention.problem import Attention
from autotune.ops.problem import Problem


def grown(fused: Fused, inputs: Sequence[Node], barred: Collection[Problem]) -> Fused | None:
    """Give the step for inputs of these shapes, or None if the rules might choose otherwise.

    Only its attention depends on the capacity. Any pages keep their shapes.
    """
    graph = fused.graph
    if any(isinstance(problem, Attention) for problem in fused.missed):
        return None
    attending = [n for n in graph.of_kind(LAUNCH) if isinstance(_problem(n), Attention)]
    # The operations that those launches replace grow too, since a new kernel is checked by them.
    replaced = [each for node in attending for each in node.arguments.fusion.nodes]
    before = Graph(graph.inputs, [*graph.outputs, *replaced])
    after = cache_passes.resized(before, [*inputs, *graph.inputs[len(inputs) :]])
    if _windows(before) != _windows(after):
        return None
    twins = dict(zip([*before.inputs, *before.nodes], [*after.inputs, *after.nodes], strict=True))
    plan, winners = cache(dispatcher.plan), {}
    for node in attending:
        slots = (twins[each].shape[2] for each in node.inputs if twins[each].shape != each.shape)
        problem = _problem(node).at(next(slots, _problem(node).size))
        if problem in barred or not (call := plan(problem)):
            return None
        winners[twins[node]] = Winner(node.arguments.fusion.moved(twins, problem), call)

    def make(node: Node, sources: tuple[Node, ...]) -> Node:
        if node in winners:
            return Node(LAUNCH, node.shape, node.dtype, sources, winners[node])
        return node.with_inputs(sources)

    graph = Graph(after.inputs, after.outputs[: len(graph.outputs)]).rewrite(make)
    return replace(fused, graph=graph, tuned=Counter(map(_problem, graph.of_kind(LAUNCH))))


def _problem(launch: Node) -> Problem:
    problem: Problem = launch.arguments.fusion.problem
    return problem


def _windows(graph: Graph) -> list[int]:
    """List the masks' windows. One takes effect only once the buffers outgrow it."""
    return [window_within(n.argument("window"), n.shape[-1]) for n in graph.of_kind(MASK)]
