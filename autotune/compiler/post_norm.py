"""The rule for a norm whose result is only added to another array."""

from collections.abc import Iterator
from functools import lru_cache

from autotune.compiler.graph import Graph
from autotune.compiler.products import addend
from autotune.compiler.rule import Fusion, outline, placeholders
from autotune.errors import AutotuneError
from autotune.ops.formats import DTYPE_NAMES
from autotune.ops.post_norm.operation import Operands, matches
from autotune.ops.post_norm.problem import PostNorm


def fusions(graph: Graph) -> Iterator[Fusion]:
    for normed in graph.results("rms_norm"):
        if (norm := normed.site) and "weight" in norm.fixed and (found := addend(normed)):
            total, site, name = found
            arrays = norm.operands["x"], norm.fixed["weight"], site.operands[name]
            if problem := _posed(outline(arrays), norm.settings["eps"]):
                yield Fusion(problem, arrays, (total,), frozenset({normed, total}))


@lru_cache(64)
def _posed(outlined: object, epsilon: float) -> PostNorm | None:
    x, weight, _ = operands = Operands(*placeholders(outlined))
    try:
        width = weight.size
        problem = PostNorm(x.size // max(width, 1), width, epsilon, DTYPE_NAMES.get(x.dtype, ""))
    except AutotuneError:
        return None
    return problem if matches(problem, operands) else None
