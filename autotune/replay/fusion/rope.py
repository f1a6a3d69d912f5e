"""The rule for rotating queries and keys, each after a norm over its heads or neither."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import mlx.core as mx

from autotune.errors import AutotuneError
from autotune.ops.formats import DTYPE_NAMES
from autotune.ops.rope import operation
from autotune.ops.rope.problem import Rope
from autotune.replay.fusion.graph import Graph, Node, Site
from autotune.replay.fusion.rule import Fusion, placeholder

_HEADS_FIRST = [0, 2, 1, 3]


class _Side(NamedTuple):
    """One rotation, and the projection whose heads it takes."""

    result: Node
    rope: Site
    projection: Node
    norm: Site | None

    @property
    def how(self) -> tuple[object, ...]:
        others = {name: node for name, node in self.rope.operands.items() if name != "a"}
        norm = self.norm and (self.norm.settings, "weight" in self.norm.fixed)
        return self.rope.settings, others, norm


def fusions(graph: Graph) -> Iterator[Fusion]:
    sides = [
        side for node in graph.results("rope") if node.site and (side := _read(node, node.site))
    ]
    for queries, keys in pairwise(sides):
        made = keys.projection.site
        if queries.how == keys.how and made and made.index < queries.rope.index:
            yield from _fusion(queries, keys)


def _read(result: Node, rope: Site) -> _Side | None:
    """The norm may come before the heads are put first, or after."""
    node, norm, transposed = rope.operands["a"], None, False
    while len(node.readers) == 1:
        if node.kind == "rms_norm" and node.site and not norm:
            node, norm = node.site.operands["x"], node.site
        elif (
            node.kind == "Transpose" and list(node.arguments[0]) == _HEADS_FIRST and not transposed
        ):
            node, transposed = node.inputs[0], True
        elif node.kind in ("Reshape", "Unflatten") and transposed:
            projection = node.inputs[0]
            split = projection.site and projection.shape[:-1] == node.shape[:2]
            return _Side(result, rope, projection, norm) if split else None
        else:
            break
    return None


def _freqs(rope: Site) -> mx.array | None:
    """The frequencies, with the call's base and scale worked in."""
    base, dims, scale = (rope.settings.get(name) for name in ("base", "dims", "scale"))
    freqs = operation.frequencies(base, dims) if base and dims else rope.fixed.get("freqs")
    return None if freqs is None or not scale else freqs.astype(mx.float32) / scale


def _fusion(queries: _Side, keys: _Side) -> Iterator[Fusion]:
    batch, heads, length, head_size = queries.result.shape
    settings, offsets = queries.rope.settings, queries.rope.operands.get("offset")
    if offsets is None or (freqs := _freqs(queries.rope)) is None:
        return
    try:
        problem = Rope(
            batch * length,
            heads,
            keys.result.shape[1],
            head_size,
            settings["dims"],
            DTYPE_NAMES.get(queries.result.dtype, ""),
            settings["traditional"],
            queries.norm.settings["eps"] if queries.norm else None,
        )
    except AutotuneError:
        return
    norms = [s.norm.fixed["weight"] for s in (queries, keys) if s.norm and "weight" in s.norm.fixed]
    nodes = queries.projection, keys.projection, offsets
    arrays = [*map(placeholder, nodes), freqs, *norms]
    if operation.poses(problem, operation.Operands(*arrays)):
        outputs = queries.result, keys.result
        yield Fusion(problem, (*nodes, freqs, *norms), outputs, frozenset(outputs))
