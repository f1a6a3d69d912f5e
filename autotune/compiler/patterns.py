"""Finds a formula in a graph. The formula is itself traced, so it follows MLX's own definitions."""

from collections.abc import Callable
from functools import cache

import mlx.core as mx

from autotune.compiler import graph
from autotune.compiler.graph import CONSTANT, INPUT, Graph, Node

Formula = Callable[..., mx.array]

_COMMUTATIVE = ("Add", "Multiply")
# MLX's number for this kind of reduction.
_SUM = 2


def match(formula: Formula, root: Node) -> list[Node] | None:
    """The formula's arguments if `root` is its result, and nothing else reads them or its steps."""
    pattern = _traced(formula, root.dtype)
    pairs = _paired(pattern.outputs[0], root, {})
    if pairs is None:
        return None
    inside = set(pairs.values())
    if any(not inside.issuperset(node.readers) for node in inside if node is not root):
        return None
    return [pairs[argument] for argument in pattern.inputs]


def only_readers(node: Node, *kinds: str) -> list[Node] | None:
    """The nodes after this one, if each is of its kind and is all that reads the one before."""
    chain = []
    for kind in kinds:
        reader, *others = node.readers
        if others or reader is None or reader.kind != kind:
            return None
        chain.append(node := reader)
    return chain


def sums_along(node: Node, axis: int) -> bool:
    """Whether the node adds along this one axis, which counts from the end."""
    if node.kind != "Reduce":
        return False
    return (node.arguments[0], list(node.arguments[1])) == (_SUM, [len(node.shape) + axis])


@cache
def _traced(formula: Formula, dtype: mx.Dtype) -> Graph:
    arguments = [mx.zeros(2, dtype) for _ in range(formula.__code__.co_argcount)]
    return graph.trace(lambda *arrays: [formula(*arrays)], arguments)


def _paired(wanted: Node, node: Node, pairs: dict[Node, Node]) -> dict[Node, Node] | None:
    """`pairs`, with the nodes under `node` that stand for those under `wanted`."""
    if wanted.dtype != node.dtype:
        return None
    if wanted.fixed:
        value = number(wanted)
        return pairs if value is not None and value == number(node) else None
    if wanted in pairs:
        return pairs if pairs[wanted] is node else None
    if wanted.kind == INPUT:
        return {**pairs, wanted: node}
    if (wanted.kind, wanted.arguments) != (node.kind, node.arguments):
        return None
    for order in (node.inputs, node.inputs[::-1])[: 1 + (node.kind in _COMMUTATIVE)]:
        found: dict[Node, Node] | None = {**pairs, wanted: node}
        for part, source in zip(wanted.inputs, order, strict=True):
            found = found and _paired(part, source, found)
        if found:
            return found
    return None


def number(node: Node) -> float | None:
    """The value of a scalar, however it was broadcast."""
    while node.kind == "Broadcast":
        node = node.inputs[0]
    scalar = node.kind == CONSTANT and not node.shape
    return node.array.item() if scalar and node.array is not None else None
