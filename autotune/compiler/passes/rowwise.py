"""The rule for what is left between launches: elementwise steps, norms and views of a few rows."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import mul
from typing import NamedTuple

import mlx.core as mx

from autotune.backends.backend import Shape
from autotune.backends.cuda import float_bits
from autotune.compiler import primitives
from autotune.compiler.capture import RMS_NORM
from autotune.compiler.graph import ITEM, LAUNCH, Graph, Node
from autotune.compiler.indexing import dense_strides
from autotune.compiler.passes import post_norm, rules
from autotune.errors import AutotuneError
from autotune.ops.formats import DTYPE_NAMES
from autotune.ops.rowwise.operation import Operands, output_shape
from autotune.ops.rowwise.problem import MOST_STEPS, Operator, Read, Rowwise, Step

# By MLX's name for the primitive.
_OPERATORS = {
    each.name.title(): each for each in Operator if each.name.title() in primitives.ELEMENTWISE
}
_OPERATORS["AsType"] = Operator.CAST


class _Access(NamedTuple):
    """Row r and column c of the result need a node's element `start + r * pitch + c * stride`."""

    start: int
    pitch: int
    stride: int


class _View(NamedTuple):
    """Where the elements of a view lie among those of its source."""

    source: Node
    strides: Sequence[int]
    offset: int = 0


class _Unfit(AutotuneError):
    """Some nodes are no program over rows of the width that was tried."""


def fusions(graph: Graph) -> Iterator[rules.Fusion]:
    """Search a graph that has its other launches in place. A post-norm is left to its own rule."""
    post_norms = {
        (each.outputs[0], 2 + each.problem.unit_offset)
        for each in post_norm.fusions(graph)
        if each.problem
    }
    taken: set[Node] = set()
    for root in reversed(graph.nodes):
        wanted = root not in taken and (_computes(root) or _is_copied(graph, root))
        if wanted and root.shape and root.size and (found := _longest(graph, root)):
            fusion, steps = found
            taken |= fusion.replaces
            if (root, steps) not in post_norms and _joins_launches(graph, fusion):
                yield fusion


def _computes(node: Node) -> bool:
    if node.kind not in _OPERATORS:
        return bool(rules.norms(node)) and node.dtype in DTYPE_NAMES
    # A quotient of two random rows is too ill-conditioned to verify.
    if node.kind == "Divide" and rules.number(node.inputs[1]) is None:
        return False
    return all(each.dtype in DTYPE_NAMES for each in (node, *node.inputs))


def _broadcast(source: Node, shape: Shape) -> _View:
    strides = [
        step * (size > 1)
        for size, step in zip(source.shape, dense_strides(source.shape), strict=True)
    ]
    return _View(source, [0] * (len(shape) - len(strides)) + strides)


def _view(node: Node) -> _View | None:
    if node.kind == "Reshape":
        return _View(node.inputs[0], dense_strides(node.shape))
    if node.kind == "Broadcast":
        return _broadcast(node.inputs[0], node.shape)
    if node.kind == "Slice":
        source, (starts, _, steps) = node.inputs[0], node.arguments[:3]
    elif node.kind == ITEM and node.inputs[0].kind == "Split":
        [source], (edges, axis) = node.inputs[0].inputs, node.inputs[0].arguments[:2]
        starts, steps = [0] * len(node.shape), [1] * len(node.shape)
        starts[axis] = (0, *edges)[node.arguments]
    else:
        return None
    if min((*starts, *steps), default=0) < 0:
        return None
    dense = dense_strides(source.shape)
    return _View(source, [*map(mul, steps, dense)], sum(map(mul, starts, dense)))


def _axes(shape: Shape, strides: Sequence[int]) -> list[tuple[int, int]]:
    """List each axis's size and stride, last first, and merge those that run on from each other."""
    merged: list[tuple[int, int]] = []
    for size, stride in zip(shape[::-1], strides[::-1], strict=True):
        if merged and stride == mul(*merged[-1]):
            merged[-1] = size * merged[-1][0], merged[-1][1]
        elif size > 1:
            merged.append((size, stride))
    return merged


def _readers(graph: Graph, node: Node) -> Iterator[Node]:
    """Yield what reads the node, in any shape."""
    for reader in filter(None, graph.readers[node]):
        yield from _readers(graph, reader) if reader.kind == "Reshape" else [reader]


def _is_launched(node: Node) -> bool:
    return (node.inputs[0] if node.kind == ITEM else node).kind == LAUNCH


def _is_copied(graph: Graph, node: Node) -> bool:
    """Say whether this is a view with gaps, which MLX would copy to hand it to a launch."""
    view = _view(node) if node.kind != "Reshape" and node.dtype in DTYPE_NAMES else None
    if view is None or _axes(node.shape, view.strides) in ([], [(node.size, 1)]):
        return False
    return any(reader.kind == LAUNCH for reader in _readers(graph, node))


def _joins_launches(graph: Graph, fusion: rules.Fusion) -> bool:
    """Say whether the program is next to a launch, and splits no kernel that MLX would compile."""
    readers = list(_readers(graph, fusion.outputs[0]))
    # Only a launch's result is merely copied. A kernel reads a weight or a cache where it lies.
    neighbours = [*fusion.operands, *(readers if fusion.problem.steps else ())]
    compiled = (node for node in neighbours if node.kind in primitives.ELEMENTWISE)
    return any(map(_is_launched, neighbours)) and all(map(_computes, compiled))


def _private(graph: Graph, root: Node) -> list[Node]:
    """List the root, and then the steps and views that nothing else needs, readers first."""
    positions, found, waiting = rules.positions(graph), {root: None}, set(root.inputs)
    while waiting and len(found) < 3 * MOST_STEPS:
        waiting.remove(node := max(waiting, key=lambda each: positions.get(each, -1)))
        known = _computes(node) or _view(node) or node.kind == "Split"
        if known and all(reader in found for reader in graph.readers[node]):
            found[node] = None
            waiting.update(node.inputs)
    return list(found)


def _longest(graph: Graph, root: Node) -> tuple[rules.Fusion, int] | None:
    """Give the longest program that ends at the root, and how many operations it replaces."""
    private = _private(graph, root)
    steps = list(filter(_computes, private))
    # A view's source may have narrower rows than the root, as when it is split into heads.
    near = [
        source for node in private for source in (node, *node.inputs) if source.dtype is not None
    ]
    near += [node.inputs[0] for node in near if node.kind == "Reshape"]
    widths = dict.fromkeys(node.shape[-1] for node in near if node.shape and node.size)
    for count in range(min(len(steps), MOST_STEPS), _computes(root) - 1, -1):
        for width in (width for width in widths if root.size % width == 0):
            with suppress(AutotuneError):
                return _Program(root, steps[:count], width).fusion(), count
    return None


class _Program:
    """Turns the `steps` under a root into reads and steps over rows of one width."""

    def __init__(self, root: Node, steps: Sequence[Node], width: int) -> None:
        self._root, self._inside = root, steps
        self._rows, self._width = root.size // width, width
        # Each value is a node under an access. A step is kept with the values that it reads.
        self._reads: dict[tuple[Node, _Access], None] = {}
        self._steps: dict[tuple[Node, _Access], list[tuple[Node, _Access]]] = {}
        self._add(root, _Access(0, width * (self._rows > 1), int(width > 1)))

    def _add(self, node: Node, access: _Access) -> tuple[Node, _Access]:
        while view := _view(node):
            node, access = view.source, self._through(access, node.shape, view)
        if (value := (node, access)) in self._steps:
            return value
        if rules.number(node) is not None:
            self._steps[value] = []
        elif node not in self._inside:
            self._reads[value] = None
        else:
            sources = node.inputs
            if node.kind == RMS_NORM:
                width = node.shape[-1]
                if (width, access.stride, access.start % width, access.pitch % width) != (
                    self._width,
                    1,
                    0,
                    0,
                ):
                    raise _Unfit
                sources = tuple(filter(None, map(node.argument, ("x", "weight"))))
            views = (_broadcast(source, node.shape) for source in sources)
            self._steps[value] = [
                self._add(v.source, self._through(access, node.shape, v)) for v in views
            ]
        return value

    def _through(self, access: _Access, shape: Shape, view: _View) -> _Access:
        """Give the access to a view's source. It is linear only if no axis carries to the next."""
        left, found = list(access), [view.offset, 0, 0]
        for size, stride in _axes(shape, view.strides):
            digits = [each % size for each in left]
            if digits[0] + digits[1] * (self._rows - 1) + digits[2] * (self._width - 1) >= size:
                raise _Unfit
            left = [each // size for each in left]
            found = [total + digit * stride for total, digit in zip(found, digits, strict=True)]
        return _Access(*found)

    def _is_per_row(self, value: tuple[Node, _Access]) -> bool:
        """With one row, tell activations from weights by their axes, as more rows would."""
        return len(value[0].shape) > 1 if self._rows == 1 else value[1].pitch > 0

    def fusion(self) -> rules.Fusion:
        """Raises `AutotuneError` if the program is no problem, or one of too many rows."""
        order = sorted(self._reads, key=self._is_per_row, reverse=True)
        places = {value: place for place, value in enumerate((*order, *self._steps))}
        halves = {node.dtype for node, _ in places} - {mx.float32}
        dtype = halves.pop() if halves else mx.float32
        reads, steps = list[Read](), list[Step]()
        for value in order:
            node, (start, pitch, stride) = value
            per_row = self._is_per_row(value) or not reads
            if per_row and node.size != self._rows * (pitch or node.size):
                raise _Unfit
            reads.append(Read(node.dtype != dtype, per_row, pitch or node.size, start, stride))
        for (node, _), sources in self._steps.items():
            operator, number = _operator(node, len(sources))
            step = Step(operator, node.dtype != dtype, *map(places.__getitem__, sources))
            steps.append(step._replace(bits=float_bits(number)))
        problem = Rowwise.of(self._rows, self._width, DTYPE_NAMES.get(dtype, ""), reads, steps)
        if halves or self._rows > problem.few_tokens:
            raise _Unfit
        operands = Operands._make([tuple(node for node, _ in order)])
        shape = output_shape(problem, operands)
        return rules.Fusion(
            _read, operands, [self._root], self._inside, shape=shape, problem=problem
        )


def _operator(node: Node, operands: int) -> tuple[Operator, float]:
    """Give a step's operator, and its number or epsilon."""
    if node.kind == RMS_NORM:
        return (Operator.NORM, Operator.WEIGHTED_NORM)[operands - 1], node.argument("eps")
    return (_OPERATORS[node.kind], 0.0) if operands else (Operator.NUMBER, node.arguments.item())


def _read(operands: Operands, problem: Rowwise) -> Rowwise:
    return problem
