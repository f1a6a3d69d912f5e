"""The rule for attention over a page, with the rotation and the norms that come before it."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any

from autotune.backends.backend import Shape
from autotune.compiler import rope
from autotune.compiler.graph import INPUT, Graph, Node, Site
from autotune.compiler.intercept import APPEND
from autotune.compiler.rule import Fusion, outline, placeholders
from autotune.errors import AutotuneError
from autotune.lm.standins import window_within
from autotune.ops.append.operands import Operands, matches
from autotune.ops.append.problem import Append
from autotune.ops.formats import DTYPE_NAMES


def fusions(graph: Graph) -> Iterator[Fusion]:
    """Nothing else may read the buffers, which lack the page's rows."""
    for site, page in pairwise(graph.sites):
        if site.function != APPEND or not (site.result and page.result):
            continue
        given, outputs = site.operands, (site.result, page.result)
        if not all(is_private(given[name]) for name in ("keys", "values")):
            continue
        plain: dict[str, Any] = given | {"new_values": rope.tokens_first(given["new_values"])}
        rotated = given["queries"], given["new_keys"]
        if rotation := _rotation(*rotated):
            arrays, how = rotation
            yield from _fusion(site, plain | arrays, how, outputs, rotated)
        yield from _fusion(site, plain, {}, outputs, ())


def is_private(buffer: Node) -> bool:
    """Whether it is an input that appending reads, and nothing else."""
    return buffer.kind == INPUT and {r and r.kind for r in buffer.readers} == {APPEND}


def _rotation(*rotated: Node) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """The operands and the problem's fields, if queries and keys come from the same rotation."""
    if not all(node.kind == "rope" and len(node.readers) == 1 for node in rotated):
        return None
    queries, keys = map(rope.read, rotated)
    offsets, freqs = queries.rope.operands.get("offset"), rope.freqs(queries.rope)
    if queries.how != keys.how or offsets is None or freqs is None:
        return None
    arrays = {
        "queries": queries.source,
        "new_keys": keys.source,
        "offsets": offsets,
        "freqs": freqs,
    }
    norms = {"query_norm": queries.norm_weight, "key_norm": keys.norm_weight}
    how = {name: queries.rope.settings[name] for name in ("dims", "traditional")}
    return arrays | norms, how | {"norm": queries.epsilon, "gain": queries.gain}


def _fusion(
    site: Site,
    given: dict[str, Any],
    rotation: dict[str, Any],
    outputs: tuple[Node, Node],
    replaces: tuple[Node, ...],
) -> Iterator[Fusion]:
    """The call as a fusion, if its arrays pose a problem."""
    window = window_within(site.settings["window"], given["keys"].shape[2])
    operands = Operands(**given, scale=site.settings["scale"], window=window)
    if problem := _posed(outline(operands), site.operands["queries"].shape, **rotation):
        yield Fusion(problem, tuple(operands.arrays), outputs, frozenset({*outputs, *replaces}))


@lru_cache(64)
def _posed(outlined: Operands, queries: Shape, **rotation: Any) -> Append | None:
    call, (batch, heads, rows, size) = placeholders(outlined), queries
    _, kv_heads, slots, value_size = call.values.shape
    try:
        problem = Append(
            *(heads, kv_heads, size, slots, rows, DTYPE_NAMES.get(call.queries.dtype, "")),
            batch=batch,
            value_size=value_size,
            causal=True,
            window=call.window,
            sinks=call.sinks is not None,
            scale=call.scale,
            **rotation,
        )
    except AutotuneError:
        return None
    return problem if call.scale and matches(problem, call) else None
