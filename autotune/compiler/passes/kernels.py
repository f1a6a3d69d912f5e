"""Opens each winner's plan into its kernel calls, and finds where views lie in their buffers."""

from collections.abc import Callable, Sequence
from functools import cache
from operator import mul
from typing import Any

import mlx.core as mx

from autotune.backends import launch
from autotune.backends.backend import Shape
from autotune.backends.launch import Launch
from autotune.compiler import primitives
from autotune.compiler.capture import capture
from autotune.compiler.graph import ITEM, LAUNCH, Call, Graph, Node, Operand
from autotune.compiler.indexing import dense_strides
from autotune.errors import Fallback

# One call of one kernel. Even a single result is an item of it.
KERNEL = "kernel"
Form = tuple[Shape, mx.Dtype]


def opened(graph: Graph) -> Graph:
    """Replace each launch's node with what its plan does: kernel calls, and views between them."""
    graph_of, results = cache(_plan_graph), dict[Node, Sequence[Node]]()

    def make(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.kind == ITEM and inputs[0] in results:
            return results[inputs[0]][node.arguments]
        forms = tuple([(each.shape, each.dtype) for each in inputs])
        if node.kind != LAUNCH or not (plan := graph_of(node.arguments.plan, forms)):
            return node.with_inputs(inputs)
        outputs = plan.rewrite(_anew, inputs=inputs).outputs
        if node.dtype is not None:
            return outputs[0]
        results[node] = outputs
        return node

    return graph.rewrite(make)


def _anew(node: Node, inputs: tuple[Node, ...]) -> Node:
    return Node(node.kind, node.shape, node.dtype, inputs, node.arguments) if inputs else node


def _plan_graph(plan: Callable[..., Sequence[mx.array]], forms: Sequence[Form]) -> Graph | None:
    """Capture a plan, with further inputs in the place of what its kernels give."""
    operands = [mx.zeros(*form) for form in forms]
    with launch.collecting(launch.dry_run) as launches:
        count = len(plan(*operands))
    if not launches or any(each.kernel.views for each, _ in launches):
        return None

    def traced(*arrays: mx.array) -> list[mx.array]:
        results = iter(arrays[len(operands) :])
        with launch.collecting(lambda each: [next(results) for _ in each.shapes]) as again:
            outputs = plan(*arrays[: len(operands)])
        return [*outputs, *(array for each, _ in again for array in each.inputs)]

    try:
        whole = capture(traced, [*operands, *(a for _, outputs in launches for a in outputs)])
    except Fallback:
        return None
    read, given = iter(whole.outputs[count:]), iter(whole.inputs[len(operands) :])
    items: dict[Node, Node] = {}
    for each, outputs in launches:
        places = list(map(Operand, range(len(each.inputs))))
        call = Call(_run, {"call": each._replace(inputs=[]), "inputs": places})
        results: Any = tuple([(array.shape, array.dtype) for array in outputs])
        node = Node(KERNEL, results, None, tuple([next(read) for _ in places]), call)
        items |= {
            next(given): Node(ITEM, a.shape, a.dtype, (node,), at) for at, a in enumerate(outputs)
        }
    return Graph(whole.inputs[: len(operands)], whole.outputs[:count]).rewrite(
        lambda node, inputs: items.get(node, node).with_inputs(inputs),
        lambda node: items.get(node, node).inputs,
    )


def _run(call: Launch, inputs: list[mx.array]) -> list[mx.array]:
    return launch.run(call._replace(inputs=inputs))


def launch_of(node: Node) -> Launch:
    found: Launch = node.arguments.named["call"]
    return found


def as_view(node: Node) -> tuple[Node, int] | None:
    """Give the array of which this is one unbroken run, if that is dense, and its first byte."""
    kind = node.kind
    if kind in (*primitives.RESHAPES, "View", "contiguous"):
        return node.inputs[0], 0
    if kind == ITEM and (whole := node.inputs[0]).kind == "Split":
        source, (indices, axis) = whole.inputs[0], whole.arguments[:2]
        strides = dense_strides(source.shape)
        first = (0, *indices)[node.arguments] * strides[axis]
    elif kind == "AsStrided":
        source, (_, strides, first) = node.inputs[0], node.arguments[:3]
    elif kind == "Slice":
        source, (starts, _, steps) = node.inputs[0], node.arguments[:3]
        first = sum(map(mul, starts, dense_strides(source.shape)))
        strides = list(map(mul, steps, dense_strides(source.shape)))
    elif kind == "Transpose":
        source, first = node.inputs[0], 0
        strides = [dense_strides(source.shape)[axis] for axis in node.arguments[0]]
    else:
        return None
    steps = zip(node.shape, strides, dense_strides(node.shape), strict=True)
    unbroken = node.size and first >= 0 and all(n == 1 or ours == dense for n, ours, dense in steps)
    return (source, first * node.dtype.size) if unbroken else None
