"""Learns how a graph's weights lie in memory, since a kernel would copy a view at every call."""

from collections.abc import Sequence

import mlx.core as mx

from autotune.compiler.graph import CONSTANT, INPUT, Graph, Node
from autotune.dispatch import probes
from autotune.ops.experts import layout
from autotune.patching import layouts

# The `arguments` of an input that is a transposed matrix or a strided stack.
_VIEW = "view"


def mark(graph: Graph, arrays: Sequence[mx.array]) -> Graph:
    """Mark the inputs that are views in this call, and that a product reads as its weight."""
    given = dict(zip(graph.inputs, arrays, strict=True))
    products = graph.of_kind("Matmul", "AddMM", "GatherMM", "GatherQMM")
    weights = {base(node.inputs[1]) for node in products}
    views = {node for node in weights if node in given and _is_view(given[node])}
    inputs = [Node(INPUT, n.shape, n.dtype, (), _VIEW) if n in views else n for n in graph.inputs]
    return graph.rewrite(Node.with_inputs, inputs=inputs) if views else graph


def base(node: Node) -> Node:
    """Give the array of which this is a view or a cast."""
    while node.kind in ("Transpose", "Reshape", "AsType"):
        node = node.inputs[0]
    return node


def is_view(weight: Node) -> bool:
    """Say whether an input or a constant does not lie in memory as its shape suggests."""
    return _is_view(weight.arguments) if weight.kind == CONSTANT else weight.arguments == _VIEW


def _is_view(array: mx.array) -> bool:
    """MLX shows only an evaluated array's layout. A wrong guess costs a copy, never a result."""
    if array.ndim not in (2, 3) or not probes.is_evaluated(array):
        return False
    return bool(layouts.probe(array) if array.ndim == 2 else layout.why_illegal(array, False))
