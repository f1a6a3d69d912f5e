"""Makes a fused step into a function whose launches run as a CUDA graph, and checks it."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import mlx.core as mx

from autotune import backends
from autotune.compiler import check, executor
from autotune.compiler.graph import INPUT, ITEM, LAUNCH, Graph, Node
from autotune.compiler.passes import stretches
from autotune.errors import Fallback
from autotune.lm import caches, stamps
from autotune.lm.standins import WRITE
from autotune.ops import registry as operations
from autotune.ops.append.problem import Append

DIFFERS = "its CUDA graph did not give the bits that its launches do"


def build(
    graph: Graph,
    plain: executor.Run,
    layout: caches.Layout,
    arrays: Callable[[], Sequence[mx.array]],
    record: check.Record,
) -> tuple[executor.Run, bool]:
    """Give the function, and whether it takes and gives each group's pages as one array.

    Args:
        plain: Runs the same graph through MLX, on what `arrays` gives.

    Raises:
        Fallback: If the step cannot run so, or does not give the same results.
    """
    if not caches.on_cuda():
        raise Fallback("it does not run on CUDA")
    if graph.of_kind(WRITE):
        # MLX would copy a buffer that is written while the step still holds it.
        raise Fallback("it writes to its cache's buffers, as it must without a winner that appends")
    problems = {node: node.arguments.fusion.problem for node in graph.of_kind(LAUNCH)}
    appends: dict[Node, Any] = {
        node: operations.of(problem).unflatten(problem, node.inputs)
        for node, problem in problems.items()
        if isinstance(problem, Append)
    }
    written = [n for n in graph.outputs if n.kind == ITEM and n.inputs[0] in appends]
    each = iter(written)
    groups = [list(islice(each, len(group.members))) for group in layout.groups]
    joins = all(len({(node.shape, node.dtype) for node in group}) == 1 for group in groups)
    groups = groups if joins else [[node] for node in written]
    ours = _with_pages_joined(graph, groups)
    # `CacheGroup.fit` has seen to the buffers, and a page is always a kernel's result or zeros.
    dense = {node for operands in appends.values() for node in (operands.keys, operands.values)}
    dense.update(ours.inputs[len(ours.inputs) - len(groups) :])
    run = executor.in_cuda_graphs(ours, dense, backends.current(), stamps.of_memory)
    # A graph's kernels are compiled anew, and so are not the very ones that were verified.
    kernels = "in a graph", *sorted(repr(check.identity(p)) for p in set(problems.values()))
    if not record.has(kernels):
        given = arrays()
        pages = iter(given[(others := len(given) - len(written)) :])
        found = run(*given[:others], *(mx.concatenate([next(pages) for _ in g]) for g in groups))
        # Past the step's rows a page holds anything, so pages are left out.
        wanted = dict(zip(graph.outputs, plain(*given), strict=True))
        places = zip(_first_pages_only(graph, groups), found, strict=True)
        pairs = ((array, wanted[node]) for node, array in places if node not in written)
        if not all(mx.array_equal(*pair, equal_nan=True) for pair in pairs):
            raise Fallback(DIFFERS)
        record.add({kernels})
    return run, joins


def _with_pages_joined(graph: Graph, groups: Sequence[Sequence[Node]]) -> Graph:
    """Make each group of written pages one output, and the pages that they come from one input.

    The host pays some microseconds for each array at every step. The pages are the last inputs.
    """
    others = list(graph.inputs[: len(graph.inputs) - sum(map(len, groups))])
    wholes = [stretches.joined(group) for group in groups]
    inputs = [Node(INPUT, whole.shape, whole.dtype) for whole in wholes]
    parts = [
        _part(whole, at, page)
        for whole, group in zip(inputs, groups, strict=True)
        for at, page in enumerate(group)
    ]
    first = {whole.inputs[0]: whole for whole in wholes}
    outputs = [first.get(node, node) for node in _first_pages_only(graph, groups)]
    made = Graph(graph.inputs, outputs).rewrite(Node.with_inputs, inputs=others + parts)
    return Graph(others + inputs, made.outputs)


def _first_pages_only(graph: Graph, groups: Sequence[Sequence[Node]]) -> list[Node]:
    """List the graph's outputs, with each group's first page standing for the whole group."""
    later = {page for group in groups for page in group[1:]}
    return [node for node in graph.outputs if node not in later]


def _part(whole: Node, index: int, like: Node) -> Node:
    rows, rest = like.shape[0], like.shape[1:]
    bounds = (index * rows, *(0 for _ in rest)), ((index + 1) * rows, *rest), (1,) * len(like.shape)
    return Node("Slice", like.shape, like.dtype, (whole,), bounds)
