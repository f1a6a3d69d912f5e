"""Builds a fused step straight from its graph, without the model's Python.

Only what the outputs still need is built: the winners' launches and the little that lies between.
"""

from collections.abc import Callable, Sequence
from functools import partial

import mlx.core as mx

from autotune.replay.fusion import choice, primitives
from autotune.replay.fusion.choice import Chosen
from autotune.replay.fusion.graph import Graph, Node, Site
from autotune.replay.fusion.intercept import APPEND, PAGE

# The nodes to be made, those that they are made from, and the function between them.
_Recipe = tuple[Sequence[Node], Sequence[Node | mx.array], Callable[..., Sequence[mx.array]]]


def rebuilt(graph: Graph, chosen: Chosen, arrays: Sequence[mx.array]) -> list[mx.array] | None:
    """The step's outputs, or None if one needs a primitive that only the step itself can make."""
    if (recipes := _ordered(graph, chosen)) is None:
        return None
    values = dict(zip(graph.inputs, arrays, strict=True))
    for nodes, sources, make in recipes:
        made = make(*[values[each] if isinstance(each, Node) else each for each in sources])
        for node, array in zip(nodes, made, strict=True):
            if (array.shape, array.dtype) != (node.shape, node.dtype):
                return None
            values[node] = array
    return [values[node] for node in graph.outputs]


def _ordered(graph: Graph, chosen: Chosen) -> list[_Recipe] | None:
    """Each after those that it reads. A step is too deep for recursion."""
    ordered: list[_Recipe] = []
    seen = set(graph.inputs)
    waiting: list[Node | _Recipe] = [*graph.outputs]
    while waiting:
        if not isinstance(item := waiting.pop(), Node):
            ordered.append(item)
        elif item not in seen:
            if (recipe := _recipe(item, chosen)) is None:
                return None
            seen.update(recipe[0])
            waiting += recipe, *[each for each in recipe[1] if isinstance(each, Node)]
    return ordered


def _recipe(node: Node, chosen: Chosen) -> _Recipe | None:
    if node in chosen:
        fusion, plan = chosen[node]
        return fusion.outputs, fusion.arrays, plan
    if node.array is not None:
        return [node], [node.array], lambda array: [array]
    if sources := list(choice.in_the_same_order(node)):
        source = next((each for each in sources if each in chosen), sources[-1])
        return [node], [source], lambda array: [array.reshape(node.shape)]
    if site := node.site:
        if site.function in (APPEND, PAGE):
            return None
        # Of the export's own arrays, only a norm's weight has been evaluated.
        operands = site.operands | (site.fixed if site.function == "rms_norm" else {})
        return [node], [*operands.values()], partial(_called, site)
    make = primitives.maker(node)
    return ([node], node.inputs, lambda *arrays: [make(*arrays)]) if make else None


def _called(site: Site, *arrays: mx.array) -> list[mx.array]:
    return [choice.alone(site.call.given(dict(zip(site.operands, arrays, strict=True))))]
