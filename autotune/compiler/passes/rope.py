"""The rule for rotating queries and keys, each after a norm over its heads or neither."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise, product
from typing import Any, NamedTuple

import mlx.core as mx

from autotune.compiler import indexing
from autotune.compiler.capture import ROPE
from autotune.compiler.graph import Graph, Node, call, constant
from autotune.compiler.passes import rules
from autotune.compiler.passes.simplify import reshaped
from autotune.ops.formats import DTYPE_NAMES
from autotune.ops.rope import operation
from autotune.ops.rope.problem import Rope

HEADS_FIRST = [0, 2, 1, 3]
_SETTINGS = ("dims", "traditional", "base", "scale", "offset", "freqs")


class Side(NamedTuple):
    """One rotation, of queries or of keys.

    Attributes:
        source: Its heads side by side, as a projection gives them, or failing that its own input.
        gain: What multiplies the rotated elements first.
    """

    result: Node
    source: Node
    norm: rules.Norm | None = None
    gain: float = 1.0

    @property
    def settings(self) -> dict[str, Any]:
        """What the two rotations of one launch must have in common."""
        given = {name: self.result.argument(name) for name in _SETTINGS}
        norm = {"norm": self.norm.eps, "unit_offset": self.norm.unit_offset} if self.norm else {}
        return given | {"norm": None, "unit_offset": False, "gain": self.gain} | norm

    @property
    def norm_weight(self) -> Node | None:
        return self.norm and self.norm.weight


def fusions(graph: Graph) -> Iterator[rules.Fusion]:
    sides = filter(None, (read(graph, node) for node in graph.of_kind(ROPE)))
    for queries, keys in (pair for both in pairwise(sides) for pair in alike(*both)):
        how, angles = queries.settings, angle_nodes(queries)
        if angles and queries.gain == 1:
            norms = queries.norm_weight, keys.norm_weight
            yield rules.Fusion(
                _problem,
                operation.Operands._make([queries.source, keys.source, *angles, *norms]),
                (queries.result, keys.result),
                shapes=(queries.result.shape, keys.result.shape),
                **{name: how[name] for name in ("dims", "traditional", "norm", "unit_offset")},
            )


def alike(queries: list[Side], keys: list[Side]) -> Iterator[tuple[Side, Side]]:
    """Yield each pair of readings that one launch could take."""
    return (pair for pair in product(queries, keys) if pair[0].settings == pair[1].settings)


def _problem(operands: operation.Operands, shapes: Any, dims: int, **how: Any) -> Rope | None:
    (batch, heads, length, size), (_, kv_heads, *_) = shapes
    dtype = DTYPE_NAMES.get(operands.queries.dtype, "")
    problem = Rope(batch * length, heads, kv_heads, size, dims, dtype, **how)
    fits = operation.OPERATION.matches(problem, operands)
    return problem if fits and tuple(operation.output_shapes(problem, operands)) == shapes else None


def read(graph: Graph, result: Node) -> list[Side]:
    """Follow a rotation back to its projection, and give a side for each reading of its norm.

    The norm may come before the transposition.
    """
    if len(result.shape) != 4 or not result.arguments.has_only("a", *_SETTINGS):
        return []
    plain = [Side(result, result.argument("a"))]
    node, gain = _scaled(graph, plain[0].source, result.argument("dims"))
    batch, heads, length, size = result.shape
    # With one head or one token, putting the heads first is only a reshape.
    norms, in_order = list[rules.Norm](), 1 in (heads, length)
    while not (in_order and node.shape == (batch, length, heads * size)):
        found = rules.norms(node)
        if len(graph.readers[node]) > 1:
            break
        if found and found[0].weight and not norms and node.shape[-1] == size:
            node, norms = found[0].x, found
        elif not in_order and _puts_heads_first(node) and node.shape == result.shape:
            node, in_order = node.inputs[0], True
        elif node.kind == "Reshape":
            node = node.inputs[0]
        else:
            break
    source = reshaped(node, (batch, length, heads * size))
    return [Side(result, source, norm, gain) for norm in norms or (None,)] if in_order else plain


def tokens_first(heads: Node) -> Node:
    """Give these heads side by side, if they are a view of that, and otherwise as they are."""
    batch, count, length, size = heads.shape
    if _puts_heads_first(heads) or (heads.kind == "Reshape" and 1 in (count, length)):
        return reshaped(heads.inputs[0], (batch, length, count * size))
    return heads


def _puts_heads_first(node: Node) -> bool:
    return node.kind == "Transpose" and node.arguments[0] == HEADS_FIRST


def _scaled(graph: Graph, node: Node, dims: int) -> tuple[Node, float]:
    """Give what YaRN has multiplied the first `dims` elements of, and by what."""
    window = (indexing.UPDATES.index("multiply"), (0,) * 4, (*node.shape[:-1], dims), (1,) * 4)
    whole = node.kind == "Multiply" and node.shape[-1] == dims
    part = node.kind == "SliceUpdate" and node.arguments == window
    alone = (whole or part) and len(graph.readers[node]) == 1
    gain = rules.number(node.inputs[1]) if alone else None
    return (node.inputs[0], gain) if gain else (node, 1.0)


def angle_nodes(side: Side) -> tuple[Node, Node] | None:
    """Give a rotation's offsets, and its frequencies with the base and scale worked in."""
    dims, _, base, scale, offset, freqs = map(side.result.argument, _SETTINGS)
    if not scale:
        return None
    if freqs is None:
        freqs = _frequencies(base, dims, scale)
    elif scale != 1:
        freqs = call("frequencies", _divided, _frequencies(2.0, dims, 1.0), x=freqs, by=scale)
    return offset if type(offset) is Node else constant(mx.array(offset, mx.int32)), freqs


def _divided(x: mx.array, by: float) -> mx.array:
    return x.astype(mx.float32) / by


@lru_cache(16)
def _frequencies(base: float, dims: int, scale: float) -> Node:
    """Give one array for all layers, which is then always in the device's cache."""
    found = operation.frequencies(base, dims) / scale
    mx.eval(found)
    return constant(found)
