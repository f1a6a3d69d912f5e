"""The rule for a norm whose result is only added to another array."""

from collections.abc import Iterator

from autotune.compiler.capture import RMS_NORM
from autotune.compiler.graph import Graph
from autotune.compiler.passes import rules
from autotune.ops.formats import DTYPE_NAMES
from autotune.ops.post_norm.operation import OPERATION, Operands
from autotune.ops.post_norm.problem import PostNorm


def fusions(graph: Graph) -> Iterator[rules.Fusion]:
    for node in graph.of_kind(RMS_NORM):
        for x, weight, eps, offset in rules.norms(node):
            if weight and (found := rules.combined(graph, node)):
                operands = Operands(x, weight, found[1])
                yield rules.Fusion(_read, operands, found[:1], [node], eps=eps, unit_offset=offset)


def _read(operands: Operands, eps: float, unit_offset: bool) -> PostNorm | None:
    x, width = operands.x, operands.weight.size
    dtype = DTYPE_NAMES.get(x.dtype, "")
    problem = PostNorm(x.size // max(width, 1), width, eps, dtype, unit_offset)
    return problem if OPERATION.matches(problem, operands) else None
