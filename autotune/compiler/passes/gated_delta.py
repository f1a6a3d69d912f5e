"""The rule for a call of mlx-lm's gated delta loop or kernel."""

from collections.abc import Iterator

from autotune.compiler.capture import GATED_DELTA_ARGUMENTS
from autotune.compiler.graph import ITEM, Graph, Node
from autotune.compiler.passes import rules
from autotune.ops.gated_delta import operation, stock
from autotune.ops.gated_delta.operands import Operands


def fusions(graph: Graph) -> Iterator[rules.Fusion]:
    for node in graph.of_kind(stock.LOOP, stock.KERNEL):
        queries, keys, *others = map(node.argument, GATED_DELTA_ARGUMENTS)
        operands = Operands(keys, queries, *others)
        if node.arguments.has_only(*GATED_DELTA_ARGUMENTS) and len(node.results) == 2:
            read = {item.arguments: item for item in graph.readers[node] if item}
            # A result that nothing reads has no node, but is made and checked all the same.
            made = [
                read.get(index, Node(ITEM, shape, dtype, (node,), index))
                for index, (shape, dtype) in enumerate(node.results)
            ]
            yield rules.Fusion(operation.read, operands, made, [node], function=node.kind)
