"""Builds a fused step straight from its graph, without the model's Python.

Only what the outputs still need is built: the winners' launches and the little that lies between.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import mlx.core as mx

from autotune.backends import shared_buffer
from autotune.compiler import choice, primitives
from autotune.compiler.choice import Chosen
from autotune.compiler.graph import Graph, Node, Site
from autotune.compiler.intercept import APPEND, PAGE, VIEW
from autotune.patching import hooks


class Recipe(NamedTuple):
    """The nodes to be made, what they are made from, and the function between them."""

    nodes: Sequence[Node]
    sources: Sequence[Node | mx.array]
    make: Callable[..., Sequence[mx.array]]

    @property
    def read(self) -> list[Node]:
        return [each for each in self.sources if isinstance(each, Node)]


class Misshapen(Exception):
    """A recipe did not give what the step itself did."""


class Section(NamedTuple):
    """A step or a stretch of one, as a function of arrays. Its recipes are in order."""

    inputs: Sequence[Node]
    recipes: Sequence[Recipe]
    outputs: Sequence[Node]

    def build(self, *arrays: mx.array) -> list[mx.array]:
        values = dict(zip(self.inputs, arrays, strict=True))
        with hooks.suspended(), shared_buffer.tracking():
            for nodes, sources, make in self.recipes:
                made = make(*[values[each] if isinstance(each, Node) else each for each in sources])
                for node, array in zip(nodes, made, strict=True):
                    if (array.shape, array.dtype) != (node.shape, node.dtype):
                        raise Misshapen
                    values[node] = array
        return [values[node] for node in self.outputs]


def whole(graph: Graph, chosen: Chosen) -> Section | None:
    """The step, or None if it needs a primitive that only its own Python can make."""
    ordered: list[Recipe] = []
    seen = set(graph.inputs)
    # A step is too deep for recursion.
    waiting: list[Node | Recipe] = [*graph.outputs]
    while waiting:
        if not isinstance(item := waiting.pop(), Node):
            ordered.append(item)
        elif item not in seen:
            if (recipe := _recipe(item, chosen)) is None:
                return None
            seen.update(recipe.nodes)
            waiting += recipe, *recipe.read
    return Section(graph.inputs, ordered, graph.outputs)


def _recipe(node: Node, chosen: Chosen) -> Recipe | None:
    if node in chosen:
        fusion, plan = chosen[node]
        return Recipe(fusion.outputs, fusion.arrays, plan)
    if node.array is not None:
        return Recipe([node], [node.array], lambda array: [array])
    if not _is_computed(node) and (sources := list(choice.in_the_same_order(node))):
        source = next(
            (each for each in sources if each in chosen or _is_computed(each)), sources[-1]
        )
        return Recipe([node], [source], lambda array: [shared_buffer.reshaped(array, node.shape)])
    if site := node.site:
        if site.function in (APPEND, PAGE):
            return None
        # Of the export's own arrays, only a norm's weight has been evaluated.
        operands = site.operands | (site.fixed if site.function == "rms_norm" else {})
        return Recipe([node], [*operands.values()], partial(_called, site))
    make = primitives.maker(node)
    return Recipe([node], node.inputs, lambda *arrays: [make(*arrays)]) if make else None


def _is_computed(node: Node) -> bool:
    """A sum's last primitive only drops an axis, but the call makes all of them."""
    return node.site is not None and node.site.function != VIEW


def _called(site: Site, *arrays: mx.array) -> list[mx.array]:
    return [choice.alone(site.call.given(dict(zip(site.operands, arrays, strict=True))))]
