"""Follows each column of an array of (batch, tokens, ...) back through the views that moved it."""

from math import prod

import numpy as np

from autotune.compiler.graph import ITEM, Node
from autotune.ops.accuracy import Indices

# A column's number is its place in a row of its source, plus this for each source before that one.
SOURCE_STEP = 2**32


def numbered(sources: list[Node], node: Node) -> Indices:
    """Number the columns of one of the `sources`, in the shape of its row."""
    row = node.shape[2:]
    return SOURCE_STEP * sources.index(node) + np.arange(prod(row), dtype=np.int64).reshape(row)


def traced(sources: list[Node], node: Node) -> Indices:
    """Give the number of the column that each element of the node's row is a copy of.

    Reshapes, splits, slices and concatenations are looked through, as long as they leave the
    first two axes alone. Any other node is a source, and is added to `sources`.
    """
    maker = node.inputs[0] if node.kind == ITEM else node
    if maker.inputs and all(each.shape[:2] == node.shape[:2] for each in maker.inputs):
        first, arguments = maker.inputs[0], maker.arguments
        if maker.kind == "Reshape":
            return traced(sources, first).reshape(node.shape[2:])
        if maker.kind == "Split" and arguments[1] >= 2:
            return np.split(traced(sources, first), arguments[0], arguments[1] - 2)[node.arguments]
        if maker.kind == "Slice" and min(arguments[2]) > 0:
            return traced(sources, first)[tuple(map(slice, *arguments[:3]))[2:]]
        if maker.kind == "Concatenate" and arguments[0] >= 2:
            parts = [traced(sources, each) for each in maker.inputs]
            return np.concatenate(parts, arguments[0] - 2)
    if node not in sources:
        sources.append(node)
    return numbered(sources, node)
