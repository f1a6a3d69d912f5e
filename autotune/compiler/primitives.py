"""The functions that make the commonest of MLX's exported primitives again."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx

from autotune.compiler.graph import Node

Maker = Callable[..., mx.array]

# Their inputs are already broadcast and of one dtype, so each call makes just that primitive.
_ELEMENTWISE: dict[str, Maker] = {
    "Add": mx.add,
    "Divide": mx.divide,
    "Erf": mx.erf,
    "Maximum": mx.maximum,
    "Minimum": mx.minimum,
    "Multiply": mx.multiply,
    "Power": mx.power,
    "Sigmoid": mx.sigmoid,
    "Subtract": mx.subtract,
    "Tanh": mx.tanh,
}


def _slice(node: Node, array: mx.array) -> mx.array:
    return array[tuple(map(slice, *node.arguments))]


_UNARY: dict[str, Maker] = {
    "AsType": lambda node, array: array.astype(node.dtype),
    "Broadcast": lambda node, array: mx.broadcast_to(array, node.shape),
    "Slice": _slice,
    "Transpose": lambda node, array: array.transpose(node.arguments[0]),
}


def maker(node: Node) -> Maker | None:
    """From the arrays of the node's inputs to its own."""
    # MLX and Python count the end of a backward slice differently.
    if node.kind == "Slice" and min(node.arguments[2]) < 1:
        return None
    if node.kind in _UNARY and len(node.inputs) == 1:
        return partial(_UNARY[node.kind], node)
    return None if node.arguments else _ELEMENTWISE.get(node.kind)
