"""Takes out the sorting of rows by expert, where each expert gets too few for that to pay.

mlx-lm sorts a step's choices, multiplies them, and puts the results back in order. That is eight
more launches, and it hides the router and the weighted sum from their rules.
"""

from math import prod
from typing import NamedTuple

import mlx.core as mx

from autotune.compiler import primitives
from autotune.compiler.graph import Graph, Node
from autotune.compiler.passes import rules
from autotune.compiler.passes.simplify import reshaped

GATHERS = ("GatherMM", "GatherQMM")
# Past these, reading each expert once for all its rows saves more than the sort costs.
_MOST_TOKENS, _MOST_ROWS_EACH = 32, 2


class _Sort(NamedTuple):
    """What is computed in sorted order.

    Attributes:
        rows, experts: Each choice's row of x, and its index, as they are sorted.
        steps: The nodes that follow from those, each choice by itself.
        restored: The gathers that put such nodes back in order.
    """

    indices: Node
    rows: Node
    experts: Node
    steps: set[Node]
    restored: set[Node]


def unsorted(graph: Graph) -> Graph:
    """Give the same results with the choices left in order, or the graph itself if none changes."""
    found = filter(None, (_sort(graph, order) for order in graph.of_kind("ArgSort")))
    sorts = {
        n: each for each in found for n in (each.rows, each.experts, *each.steps, *each.restored)
    }

    def sources(node: Node) -> tuple[Node, ...]:
        if (sort := sorts.get(node)) is None or node in sort.steps:
            return node.inputs
        return (sort.indices,) if node is sort.experts else node.inputs[:1]

    def make(node: Node, inputs: tuple[Node, ...]) -> Node:
        if (sort := sorts.get(node)) is None:
            return (
                reshaped(inputs[0], node.shape)
                if node.kind == "Reshape"
                else node.with_inputs(inputs)
            )
        leading = sort.indices.shape
        if node in sort.restored:
            return reshaped(inputs[0], node.shape)
        if node is sort.rows:
            return reshaped(inputs[0], (*leading[:-1], 1, *node.shape[1:]))
        shape = (*leading, *node.shape[1:])
        if node is sort.experts or node.kind == "Reshape":
            return reshaped(inputs[0], shape)
        if node.kind in GATHERS:
            settings = (*node.arguments[: 4 * (node.kind == "GatherQMM")], False, False)
            inputs = (*inputs[:-2], _default_index(inputs[0]), inputs[-1])
            return Node(node.kind, shape, node.dtype, inputs, settings)
        return Node(node.kind, shape, node.dtype, inputs, node.arguments)

    return graph.rewrite(make, sources) if sorts else graph


def _default_index(x: Node) -> Node:
    count = prod(x.shape[:-2])
    return reshaped(Node("Arange", (count,), mx.uint32, (), (0, count, 1)), x.shape[:-2])


def _sort(graph: Graph, order: Node) -> _Sort | None:
    """Read `order = argsort(flat)`, `flat[order]`, `x[order // top_k]` and `argsort(order)`."""
    flat, readers = order.inputs[0], {each.kind: each for each in graph.readers[order] if each}
    if flat.kind != "Reshape" or len(flat.shape) != 1 or len(flat.inputs[0].shape) < 2:
        return None
    if len(graph.readers[order]) != 3 or readers.keys() != {"Gather", "FloorDivide", "ArgSort"}:
        return None
    indices, experts, tokens = flat.inputs[0], readers["Gather"], readers["FloorDivide"]
    rows, top_k = graph.readers[tokens][0], indices.shape[-1]
    if not (
        rules.takes_rows(experts, order)
        and experts.inputs[0] is flat
        and rules.takes_rows(rows, tokens)
    ):
        return None
    count = rows.inputs[0].shape[0]
    if (
        rules.number(tokens.inputs[1]) != top_k
        or count * top_k != flat.size
        or count > _MOST_TOKENS
    ):
        return None
    sort = _Sort(indices, rows, experts, set(), set())
    return sort if _follow(graph, sort, readers["ArgSort"]) else None


def _follow(graph: Graph, sort: _Sort, inverse: Node) -> bool:
    """Fill in the sort's steps, and say whether their order could show nowhere."""
    waiting = [sort.rows, sort.experts]
    while waiting:
        for reader in graph.readers[waiting.pop()]:
            if reader is None or reader.dtype is None:
                return False
            if rules.takes_rows(reader, inverse):
                sort.restored.add(reader)
            elif reader not in sort.steps:
                sort.steps.add(reader)
                waiting.append(reader)
    # Once unsorted, the choices of a token share its row, which only a product broadcasts.
    shared = all(reader.kind in GATHERS for reader in graph.readers[sort.rows])
    inside = {sort.rows, sort.experts, *sort.steps}
    return shared and all(_keeps_choices_apart(node, sort, inside) for node in sort.steps)


def _keeps_choices_apart(node: Node, sort: _Sort, inside: set[Node]) -> bool:
    """Say whether each row of the node comes from the same row of its sorted inputs alone."""
    if node.shape[:1] != sort.experts.shape:
        return False
    if node.kind in GATHERS:
        x, *weights, left, right = node.inputs
        few = len(weights[0].shape) == 3 and node.shape[0] <= _MOST_ROWS_EACH * weights[0].shape[0]
        rows = x in inside and len(x.shape) == 3 and primitives.is_default_index(left, x)
        return (
            few
            and rows
            and right in inside
            and len(right.shape) == 1
            and inside.isdisjoint(weights)
        )
    if node.kind in primitives.ELEMENTWISE or node.kind == "AsType":
        rank = len(node.shape)
        return all((len(each.shape) == rank) == (each in inside) for each in node.inputs)
    return node.kind == "Reshape" or (
        rules.takes_rows(node, node.inputs[-1]) and node.inputs[0] not in inside
    )
