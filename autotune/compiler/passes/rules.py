"""What a rule finds in a graph, and the helpers that rules share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from functools import cache, cached_property, lru_cache, wraps
from typing import Any, NamedTuple, TypeVar

import mlx.core as mx

from autotune.backends.backend import Shape
from autotune.compiler import capture, indexing, primitives
from autotune.compiler.graph import CONSTANT, INPUT, Graph, Node
from autotune.compiler.passes.simplify import simplify, unbroadcast
from autotune.errors import AutotuneError
from autotune.ops.problem import Problem

Found = TypeVar("Found")
Formula = Callable[..., mx.array]

_COMMUTATIVE = ("Add", "Multiply", "Maximum", "Minimum")
_NORM_ARGUMENTS = ("x", "weight", "eps")
# Any kind of tuple, named or not, from its items.
_make: Callable[..., Any] = tuple.__new__


class Fusion:
    """Some nodes of a graph that one launch could make, if they amount to a problem.

    Attributes:
        replaces: The nodes that it makes needless. Two fusions that share one are rivals.
        compared: For an output that may rightly differ, a node over it that may not.
        shape: That in which the launch makes its one output, if that then has to be reshaped.
    """

    def __init__(
        self,
        read: Callable[..., Problem | None],
        operands: Any,
        outputs: Sequence[Node],
        also: Iterable[Node] = (),
        compared: Mapping[Node, Node] | None = None,
        shape: Shape | None = None,
        **settings: Any,
    ) -> None:
        """`read` gives the problem from the settings and from arrays like the `operands`' nodes."""
        self._read, self._operands, self._settings = read, operands, settings
        self.outputs, self.replaces = tuple(outputs), frozenset([*outputs, *also])
        self.shape = None if shape == outputs[0].shape else shape
        reshaped = (Node("Reshape", n.shape, n.dtype, (n,)) for n in outputs if self.shape)
        self.compared = compared or {node.inputs[0]: node for node in reshaped}

    @cached_property
    def problem(self) -> Any:
        """Its problem, or None. Most fusions lose to a rival first, and are never read."""
        return _problem(self._read, _outline(self._operands), **self._settings)

    @cached_property
    def operands(self) -> tuple[Node, ...]:
        return tuple(self._operands.arrays)

    @property
    def nodes(self) -> tuple[Node, ...]:
        """Those that a check of its launch starts from."""
        return *self.operands, *self.outputs, *self.compared.values()

    def moved(self, twins: Mapping[Node, Node], problem: Problem) -> "Fusion":
        """Give the same fusion over the twins of its `nodes`, where it poses this problem."""
        new = copy(self)
        new.problem, new.operands = problem, tuple(twins[node] for node in self.operands)
        new.outputs = tuple(twins[node] for node in self.outputs)
        new.compared = {twins[output]: twins[node] for output, node in self.compared.items()}
        return new


# Of rivals, the one that saves the most launches comes first.
Rule = Callable[[Graph], Iterable[Fusion]]


class _Outline(NamedTuple):
    shape: Shape
    dtype: mx.Dtype


def _outline(operands: Any) -> Any:
    """Keep only shapes and dtypes, so that layers that are alike are read only once."""
    if (kind := type(operands)) is Node:
        return _make(_Outline, (operands.shape, operands.dtype))
    if isinstance(operands, tuple):
        return _make(kind, [each if each is None else _outline(each) for each in operands])
    return operands


def _placeholders(outlined: Any) -> Any:
    if isinstance(outlined, _Outline):
        return mx.zeros(outlined.shape, outlined.dtype)
    if isinstance(outlined, tuple):
        return _make(type(outlined), map(_placeholders, outlined))
    return outlined


@lru_cache(512)
def _problem(read: Callable[..., Problem | None], outlined: Any, **settings: Any) -> Problem | None:
    try:
        return read(_placeholders(outlined), **settings)
    except AutotuneError:
        return None


def once(find: Callable[[Graph], Found]) -> Callable[[Graph], Found]:
    """Remember, with each graph, something that several rules ask of it."""

    @wraps(find)
    def kept(graph: Graph) -> Found:
        if find not in graph.memo:
            graph.memo[find] = find(graph)
        found: Found = graph.memo[find]
        return found

    return kept


@once
def positions(graph: Graph) -> dict[Node, int]:
    return {node: index for index, node in enumerate(graph.nodes)}


def only_readers(graph: Graph, node: Node, *kinds: str) -> list[Node] | None:
    """List the nodes after this one, if each is of its kind and alone reads the one before."""
    chain = []
    for kind in kinds:
        reader, *others = graph.readers[node]
        if others or reader is None or reader.kind != kind:
            return None
        chain.append(node := reader)
    return chain


def combined(graph: Graph, node: Node, kind: str = "Add") -> tuple[Node, Node] | None:
    """If the node's one reader adds another array to it, say, give that reader and that array."""
    for reader in only_readers(graph, node, kind) or ():
        if reader.shape == node.shape:
            return reader, reader.inputs[reader.inputs[0] is node]
    return None


def sums_along(node: Node, axis: int) -> bool:
    """Say whether the node adds along this one axis, which counts from the end."""
    return node.kind == "Reduce" and node.arguments == (primitives.SUM, [len(node.shape) + axis])


def takes_rows(node: Node | None, index: Node) -> bool:
    """Say whether the node is `source[index]`."""
    if node is None or node.kind != "Gather" or node.inputs[1:] != (index,):
        return False
    source = node.inputs[0]
    plain = node.arguments[0] == [0] and node.shape == (*index.shape, *source.shape[1:])
    return plain and source is not index and indexing.takes_rows(source.shape, *node.arguments[:2])


def number(node: Node) -> float | None:
    """Give the value of a constant scalar, however it was broadcast."""
    node = unbroadcast(node)
    return node.arguments.item() if node.kind == CONSTANT and not node.shape else None


class Norm(NamedTuple):
    """The arguments of an RMSNorm. With `unit_offset`, it scales by `1 + weight`."""

    x: Node
    weight: Node | None
    eps: float
    unit_offset: bool = False


def norms(node: Node) -> list[Norm]:
    """List the ways in which a kernel could take this node as its norm, if it is one.

    A weight that is `1 + w` is first read as `w` with a unit offset, which saves the sum's launch.
    Any cast after the sum hides it, as it must: a kernel rounds the sum to the norm's own dtype.
    """
    if node.kind != capture.RMS_NORM or not node.arguments.has_only(*_NORM_ARGUMENTS):
        return []
    written = Norm(*map(node.argument, _NORM_ARGUMENTS))
    if (total := written.weight) and total.kind == "Add":
        for one, weight in (total.inputs, total.inputs[::-1]):
            if weight.shape == total.shape and number(one) == 1:
                return [written._replace(weight=weight, unit_offset=True), written]
    return [written]


def match(graph: Graph, formula: Formula, root: Node) -> list[Node] | None:
    """Give the formula's arguments if `root` is its result, and nothing else reads its steps.

    The formula is itself captured, so it follows MLX's own definitions.
    """
    pattern = captured(formula, root.dtype, (2,))
    if (pairs := paired(pattern.outputs[0], root, {})) is None:
        return None
    inside = set(pairs.values())
    if any(not inside.issuperset(graph.readers[node]) for node in inside if node is not root):
        return None
    return [pairs[argument] for argument in pattern.inputs]


@cache
def captured(formula: Callable[..., mx.array], dtype: mx.Dtype, shape: Shape, *more: Any) -> Graph:
    """Give the graph of a formula, whose last arguments are `more` and whose others are arrays."""
    arrays = [mx.zeros(shape, dtype) for _ in range(formula.__code__.co_argcount - len(more))]
    return simplify(capture.capture(lambda *given: [formula(*given, *more)], arrays))


def paired(wanted: Node, node: Node, pairs: dict[Node, Node]) -> dict[Node, Node] | None:
    """Add to `pairs` the nodes under `node` that stand for those under `wanted`, if all do."""
    if wanted.dtype != node.dtype:
        return None
    if wanted in pairs:
        return pairs if pairs[wanted] is node else None
    if wanted.kind == INPUT:
        return {**pairs, wanted: node}
    if wanted.kind != node.kind:
        return None
    if wanted.kind == CONSTANT:
        return pairs if number(wanted) == number(node) is not None else None
    if wanted.arguments != node.arguments:
        return None
    for order in (node.inputs, node.inputs[::-1])[: 1 + (node.kind in _COMMUTATIVE)]:
        found: dict[Node, Node] | None = {**pairs, wanted: node}
        for part, source in zip(wanted.inputs, order, strict=True):
            found = found and paired(part, source, found)
        if found:
            return found
    return None
