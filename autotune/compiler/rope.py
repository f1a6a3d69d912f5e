"""The rule for rotating queries and keys, each after a norm over its heads or neither."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import mlx.core as mx

from autotune.compiler import patterns
from autotune.compiler.graph import Graph, Node, Site
from autotune.compiler.intercept import VIEW
from autotune.compiler.rule import Fusion, outline, placeholders
from autotune.errors import AutotuneError
from autotune.ops.formats import DTYPE_NAMES
from autotune.ops.rope import operation
from autotune.ops.rope.problem import Rope

_HEADS_FIRST = [0, 2, 1, 3]
# MLX's number for a slice's update that multiplies.
_PRODUCT = 3


class Side(NamedTuple):
    """One rotation.

    Attributes:
        source: The projection whose heads it takes, or failing that the array that it is given.
        gain: What multiplies the rotated elements first.
    """

    result: Node
    rope: Site
    source: Node
    norm: Site | None = None
    gain: float = 1.0

    @property
    def how(self) -> tuple[object, ...]:
        others = {name: node for name, node in self.rope.operands.items() if name != "a"}
        return self.rope.settings, others, self.epsilon, self.gain

    @property
    def epsilon(self) -> float | None:
        return self.norm.settings["eps"] if self.norm else None

    @property
    def norm_weight(self) -> mx.array | None:
        return self.norm.fixed["weight"] if self.norm else None


def fusions(graph: Graph) -> Iterator[Fusion]:
    for queries, keys in pairwise(map(read, graph.results("rope"))):
        made = keys.source.site
        ready = made and made.index < queries.rope.index and queries.source.site
        if queries.how == keys.how and queries.gain == 1 and ready:
            yield from _fusion(queries, keys)


def read(result: Node) -> Side:
    """The norm may come before the heads are put first, or after."""
    assert result.site is not None
    plain = Side(result, result.site, result.site.operands["a"])
    node, gain = _scaled(plain.source, result.site.settings["dims"])
    norm, transposed = None, False
    while len(node.readers) == 1:
        if node.kind == "rms_norm" and node.site and "weight" in node.site.fixed and not norm:
            node, norm = node.site.operands["x"], node.site
        elif _puts_heads_first(node) and not transposed:
            node, transposed = node.inputs[0], True
        elif transposed and (projection := _projection(node)):
            return Side(result, result.site, projection, norm, gain)
        else:
            break
    return plain


def tokens_first(heads: Node) -> Node:
    """The projection of which these heads are a view, or else the heads themselves."""
    return (_puts_heads_first(heads) and _projection(heads.inputs[0])) or heads


def _puts_heads_first(node: Node) -> bool:
    return node.kind == "Transpose" and list(node.arguments[0]) == _HEADS_FIRST


def _projection(split: Node) -> Node | None:
    if split.kind not in ("Reshape", "Unflatten") or not split.site:
        return None
    whole = split.site.operands["a"] if split.site.function == VIEW else None
    return whole if whole and whole.shape[:-1] == split.shape[:2] else None


def _scaled(node: Node, dims: int) -> tuple[Node, float]:
    """What YaRN has multiplied the first `dims` elements of, and by what."""
    window = [_PRODUCT, (0,) * 4, (*node.shape[:-1], dims), (1,) * 4]
    whole = node.kind == "Multiply" and node.shape[-1] == dims
    part = node.kind == "SliceUpdate" and list(node.arguments) == window
    gain = patterns.number(node.inputs[1]) if (whole or part) and len(node.readers) == 1 else None
    return (node.inputs[0], gain) if gain else (node, 1.0)


def freqs(rope: Site) -> mx.array | None:
    """The frequencies, with the call's base and scale worked in."""
    base, dims, scale = (rope.settings.get(name) for name in ("base", "dims", "scale"))
    if not scale:
        return None
    if base and dims:
        return _frequencies(base, dims, scale)
    given = rope.fixed.get("freqs")
    return given if given is None or scale == 1 else given.astype(mx.float32) / scale


@lru_cache(16)
def _frequencies(base: float, dims: int, scale: float) -> mx.array:
    """One array for all layers, which is then always in the device's cache."""
    found = operation.frequencies(base, dims) / scale
    mx.eval(found)
    return found


def _fusion(queries: Side, keys: Side) -> Iterator[Fusion]:
    batch, heads, length, head_size = queries.result.shape
    settings, offsets = queries.rope.settings, queries.rope.operands.get("offset")
    if offsets is None or (divisors := freqs(queries.rope)) is None:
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
            queries.epsilon,
        )
    except AutotuneError:
        return
    norms = [side.norm_weight for side in (queries, keys) if side.norm_weight is not None]
    nodes = queries.source, keys.source, offsets
    arrays = [*placeholders(outline(nodes)), divisors, *norms]
    if operation.matches(problem, operation.Operands(*arrays)):
        outputs = queries.result, keys.result
        yield Fusion(problem, (*nodes, divisors, *norms), outputs, frozenset(outputs))
