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
        if (norm := rules.norm(node)) and norm.weight and (found := rules.combined(graph, node)):
            operands = Operands(norm.x, norm.weight, found[1])
            yield rules.Fusion(_read, operands, found[:1], [node], eps=norm.eps)


def _read(operands: Operands, eps: float) -> PostNorm | None:
    x, width = operands.x, operands.weight.size
    problem = PostNorm(x.size // max(width, 1), width, eps, DTYPE_NAMES.get(x.dtype, ""))
    return problem if OPERATION.matches(problem, operands) else None
