"""A function's dataflow: the one form in which it is captured, changed and run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

import mlx.core as mx

from autotune.backends.backend import Shape
from autotune.errors import Fallback

INPUT, CONSTANT, ITEM, LAUNCH = "input", "constant", "item", "launch"


@dataclass(eq=False, slots=True)
class Node:
    """One array of a graph, and how it is made. It is never changed.

    A call with several results is a node with no dtype, whose `shape` lists the shape and dtype
    of each. Each result is an `ITEM` of it.

    Attributes:
        kind: MLX's name for its primitive, a composite call's name, or one of the four above.
        arguments: A primitive's settings, a composite's `Call`, a constant's array, an item's
            index, or the winner of a launch.
    """

    kind: str
    shape: Shape
    dtype: Any
    inputs: tuple["Node", ...] = ()
    arguments: Any = ()

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def results(self) -> Sequence[Any]:
        """The shape and dtype of each of its results."""
        return self.shape if self.dtype is None else [(self.shape, self.dtype)]

    def with_inputs(self, inputs: tuple["Node", ...]) -> "Node":
        if inputs == self.inputs:
            return self
        return Node(self.kind, self.shape, self.dtype, inputs, self.arguments)

    def argument(self, name: str, default: Any = None) -> Any:
        """Give a composite call's argument, with nodes in the place of its arrays."""
        value = self.arguments.named.get(name, default)
        return self.inputs[value[0]] if type(value) is Operand else _filled(value, self.inputs)


class Operand(NamedTuple):
    """Stands for one of a node's inputs among the arguments of its `Call`."""

    position: int


class Call(NamedTuple):
    """A function that is one node, whatever MLX makes of it on this device.

    Attributes:
        named: Its arguments by name, with an `Operand` for each array.
        positional: How many of those were given by position.
    """

    function: Callable[..., Any]
    named: dict[str, Any]
    positional: int = 0

    def run(self, arrays: Sequence[mx.array]) -> Any:
        # Handles of its own, since the function may change an argument in place.
        handles = [array.__copy__() for array in arrays]
        given = [(name, _filled(value, handles)) for name, value in self.named.items()]
        first, rest = given[: self.positional], given[self.positional :]
        return self.function(*(value for _, value in first), **dict(rest))

    def has_only(self, *names: str) -> bool:
        """Say whether every other argument, such as one that a later MLX adds, is None."""
        return all(value is None or name in names for name, value in self.named.items())


def _filled(value: Any, inputs: Sequence[Any]) -> Any:
    if type(value) is Operand:
        return inputs[value.position]
    if type(value) in (list, tuple):
        return type(value)([_filled(each, inputs) for each in value])
    return value


def constant(array: mx.array) -> Node:
    return Node(CONSTANT, array.shape, array.dtype, (), array)


def call(kind: str, function: Callable[..., Any], like: Any, **named: Any) -> Node:
    """Make a composite node with the shape and dtype of `like`, from nodes and settings."""
    inputs = tuple(value for value in named.values() if type(value) is Node)
    given = {n: Operand(inputs.index(v)) if type(v) is Node else v for n, v in named.items()}
    return Node(kind, like.shape, like.dtype, inputs, Call(function, given))


Sources = Callable[[Node], Sequence[Node]]
_inputs: Sources = attrgetter("inputs")


def ordered(
    outputs: Iterable[Node], sources: Sources = _inputs, known: Iterable[Node] = ()
) -> list[Node]:
    """List the outputs and all that they need, each after its sources, but for those `known`."""
    found = dict.fromkeys(known)
    entered, skipped = set[Node](), len(found)
    # A graph is too deep for recursion. None marks that the node below it is complete.
    waiting: list[Any] = [*outputs][::-1]
    while waiting:
        if (node := waiting.pop()) is None:
            found[waiting.pop()] = None
        elif node not in found:
            if node in entered:
                raise Fallback("two of its launches would each wait for the other")
            entered.add(node)
            waiting += node, None
            waiting += sources(node)[::-1]
    return list(found)[skipped:]


@dataclass(frozen=True, eq=False)
class Graph:
    """The outputs of a function, as nodes over its inputs.

    Attributes:
        memo: What several rules ask of one graph, by the function that works it out.
    """

    inputs: Sequence[Node]
    outputs: Sequence[Node]
    memo: dict[object, Any] = field(default_factory=dict)

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node that the outputs need, in an order in which they can be made."""
        return ordered(self.outputs, known=self.inputs)

    @cached_property
    def readers(self) -> dict[Node, list[Any]]:
        """The nodes that read each node. None stands for an output."""
        found: dict[Node, list[Any]] = {node: [] for node in (*self.inputs, *self.nodes)}
        for node in self.nodes:
            for source in node.inputs:
                found[source].append(node)
        for node in self.outputs:
            found[node].append(None)
        return found

    def of_kind(self, *kinds: str) -> list[Node]:
        return [node for node in self.nodes if node.kind in kinds]

    def bind(self, arrays: Mapping[int, mx.array]) -> "Graph":
        """Make constants of some inputs, which are given by their places."""
        nodes = [constant(arrays[i]) if i in arrays else n for i, n in enumerate(self.inputs)]
        outputs = self.rewrite(Node.with_inputs, inputs=nodes).outputs
        return Graph([node for node in nodes if node.kind != CONSTANT], outputs)

    def rewrite(
        self,
        make: Callable[[Node, tuple[Node, ...]], Node],
        sources: Sources | None = None,
        inputs: Sequence[Node] | None = None,
    ) -> "Graph":
        """Make the graph anew, node by node.

        Args:
            make: Gives a node's replacement, from the node and those of its sources.
            sources: What each node is now made from, if not from its own inputs.
            inputs: The nodes that take the place of the graph's inputs.
        """
        new = dict(zip(self.inputs, inputs or self.inputs, strict=True))
        replaced, made_from = new.__getitem__, sources or _inputs
        for node in ordered(self.outputs, sources, self.inputs) if sources else self.nodes:
            new[node] = make(node, tuple(map(replaced, made_from(node))))
        return Graph(inputs or self.inputs, [new[node] for node in self.outputs])
