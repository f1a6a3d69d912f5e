"""Gives a graph one form for each computation, however its Python was spelled.

Views become as few reshapes and transpositions as will do, since the host pays for each at every
run. Broadcasts that an operation makes by itself are dropped, and a product keeps its batch axes.
"""

from collections.abc import Sequence

import mlx.core as mx

from autotune.backends.backend import Shape
from autotune.compiler import indexing, primitives
from autotune.compiler.graph import Graph, Node, call

_PRODUCTS = ("Matmul", "QuantizedMatmul")
_WORD = 2**32


def simplify(graph: Graph) -> Graph:
    views: dict[object, Node] = {}

    def make(node: Node, inputs: tuple[Node, ...]) -> Node:
        kind = node.kind
        if kind in primitives.ELEMENTWISE:
            return node.with_inputs(_unbroadcast(inputs, node.shape, 0))
        if kind in primitives.RESHAPES or kind == "Transpose":
            alone = len(graph.readers[node.inputs[0]]) == 1
            found = (alone and _batched_product(node, inputs[0], views)) or view(node, inputs[0])
            return _shared(found, views)
        if kind in _PRODUCTS:
            return node.with_inputs(_unbroadcast(inputs, node.shape, 2))
        if kind == "Gather" and indexing.takes_rows(inputs[0].shape, *node.arguments[:2]):
            return _taken(node, inputs)
        if kind == "AsType":
            return _cast(node, inputs[0])
        return node.with_inputs(inputs)

    return graph.rewrite(make)


def view(node: Node, source: Node) -> Node:
    """Make a reshape or a transposition anew, on another source."""
    if node.kind == "Transpose":
        return transposed(source, node.arguments[0])
    return reshaped(source, node.shape)


def reshaped(node: Node, shape: Shape) -> Node:
    source = node.inputs[0] if node.kind == "Reshape" else node
    return source if source.shape == shape else Node("Reshape", shape, node.dtype, (source,))


def transposed(node: Node, axes: Sequence[int]) -> Node:
    if node.kind == "Transpose":
        node, axes = node.inputs[0], [node.arguments[0][axis] for axis in axes]
    shape = tuple([node.shape[axis] for axis in axes])
    moved = [axis for axis in axes if node.shape[axis] != 1]
    if moved == sorted(moved):
        return reshaped(node, shape)
    return Node("Transpose", shape, node.dtype, (node,), (list(axes),))


def swapped(node: Node) -> Node:
    """Transpose the last two axes."""
    *batch, rows, columns = range(len(node.shape))
    return transposed(node, [*batch, columns, rows])


def _shared(node: Node, views: dict[object, Node]) -> Node:
    """Use one node for equal reshapes, so that rules see products share an input."""
    return views.setdefault((node.inputs, node.shape), node) if node.kind == "Reshape" else node


def unbroadcast(node: Node) -> Node:
    while node.kind == "Broadcast":
        node = node.inputs[0]
    return node


def _unbroadcast(inputs: tuple[Node, ...], shape: Shape, kept: int) -> tuple[Node, ...]:
    """Drop the inputs' broadcasts if the result keeps its shape. `kept` axes do not broadcast."""
    bare = tuple(map(unbroadcast, inputs))
    if bare == inputs:
        return inputs
    if kept and any(a.shape[-kept:] != b.shape[-kept:] for a, b in zip(bare, inputs, strict=True)):
        return inputs
    batches = [node.shape[: len(node.shape) - kept] for node in bare]
    wanted = shape[: len(shape) - kept]
    return bare if wanted in batches or mx.broadcast_shapes(*batches) == wanted else inputs


def _batched_product(node: Node, product: Node, views: dict[object, Node]) -> Node | None:
    """Undo MLX's flattening of a dense product's batch axes into its rows."""
    if node.kind == "Transpose" or product.kind not in ("Matmul", "AddMM") or not node.shape:
        return None
    x, weight, *added = product.inputs
    if len(product.shape) != 2 or node.shape[-1] != product.shape[-1]:
        return None
    x = _shared(reshaped(x, (*node.shape[:-1], x.shape[-1])), views)
    added = [c if len(c.shape) < 2 else None for c in map(unbroadcast, added)]  # type: ignore[misc]
    if None in added:
        added = [reshaped(product.inputs[2], node.shape)]
    return Node(product.kind, node.shape, node.dtype, (x, weight, *added), product.arguments)


def _taken(node: Node, inputs: tuple[Node, ...]) -> Node:
    """Leave out the unit axes that a gather keeps for its indices, as Python's indexing does."""
    axes, sizes = node.arguments[:2]
    rest = (size for axis, size in enumerate(sizes) if axis not in axes)
    shape = (*node.shape[: len(node.shape) - len(sizes)], *rest)
    return reshaped(Node("Gather", shape, node.dtype, inputs, node.arguments), node.shape)


def _cast(node: Node, source: Node) -> Node:
    if source.dtype == node.dtype:
        return source
    if source.kind == "Transpose":
        # A cast keeps its input's layout, so a promoted weight still lies as it is stored.
        inner = source.inputs[0]
        return transposed(Node("AsType", inner.shape, node.dtype, (inner,), node.arguments),
                          source.arguments[0])  # fmt: skip
    if source.kind == "RandomBits" and node.dtype == mx.float32 and source.arguments[1] == 4:
        return call("random", _random_words, node, key=source.inputs[0], shape=node.shape)
    return node.with_inputs((source,))


def _random_words(key: mx.array, shape: Shape) -> mx.array:
    """Give random words as floats. `uniform` divides those by a power of two, which is exact."""
    return mx.random.uniform(shape=shape, key=key) * float(_WORD)
