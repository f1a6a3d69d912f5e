"""A function's dataflow, as MLX exports it, with each intercepted call placed in it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from autotune.backends import export
from autotune.backends.backend import Shape
from autotune.replay.fusion.intercept import ELEMENTWISE, SUM, VIEW, Invocation, intercepting

INPUT, CONSTANT = "input", "constant"


@dataclass(eq=False, slots=True)
class Node:
    """One array of the graph.

    Attributes:
        kind: MLX's name for its primitive, an intercepted function's name, or one of the two above.
        fixed: Whether it depends on no input, as a weight does.
        array: The value of a `CONSTANT`.
        site: The first intercepted call that returned it.
        readers: The nodes that the outputs need, and that read this one. None stands for an output.
    """

    kind: str
    shape: Shape
    dtype: mx.Dtype
    inputs: tuple["Node", ...] = ()
    arguments: Any = None
    fixed: bool = False
    array: mx.array | None = None
    site: "Site | None" = None
    readers: list["Node | None"] = field(default_factory=list)


@dataclass(frozen=True, eq=False, slots=True)
class Site:
    """An intercepted call.

    Attributes:
        index: How many came before it.
        fixed: Those of its operands that depend on no input, as arrays.
        settings: Its arguments that are not arrays.
    """

    index: int
    function: str
    operands: dict[str, Node]
    fixed: dict[str, mx.array]
    settings: dict[str, Any]
    result: Node | None


@dataclass(frozen=True, slots=True)
class Graph:
    inputs: list[Node]
    outputs: list[Node]
    sites: list[Site]

    def results(self, *functions: str) -> list[Node]:
        """What calls of these functions gave, where the outputs need it, in order."""
        found = (site.result for site in self.sites if site.function in functions)
        return [node for node in dict.fromkeys(found) if node and node.readers]


def trace(function: Callable[..., Sequence[mx.array]], inputs: Sequence[mx.array]) -> Graph:
    """Nothing is evaluated. Each call's arrays are exported as outputs, which gives their names."""
    seen: list[tuple[Invocation, dict[str, mx.array], mx.array | None]] = []

    def note(call: Invocation) -> mx.array:
        result = call.stock()
        # A copy is a second handle on one array: `*=` would point the first at another.
        arrays = {name: array.__copy__() for name, array in call.arrays.items()}
        seen.append((call, arrays, result.__copy__() if isinstance(result, mx.array) else None))
        return result

    def exported(*arrays: mx.array) -> list[mx.array]:
        with intercepting(note):
            outputs = function(*arrays)
        noted = (a for _, given, result in seen for a in (*given.values(), result) if a is not None)
        return [*noted, *outputs]

    given, returned = _nodes(export.events(exported, inputs))
    rest, sites = iter(returned), []
    for index, (call, arrays, result) in enumerate(seen):
        operands = {name: next(rest) for name in arrays}
        fixed = {name: array for name, array in arrays.items() if operands[name].fixed}
        settings = {name: value for name, value in call.arguments.items() if name not in arrays}
        node = None if result is None else next(rest)
        sites.append(site := Site(index, call.function, operands, fixed, settings, node))
        if node and node.site is None and node not in operands.values():
            node.site = site
            # What a call is made of differs between back ends, so rules see it as one node.
            if call.function not in (ELEMENTWISE, SUM, VIEW):
                node.kind, node.inputs = call.function, tuple(operands.values())
    graph = Graph(given, list(rest), sites)
    _find_readers(graph.outputs)
    return graph


def _nodes(events: Sequence[export.Event]) -> tuple[list[Node], list[Node]]:
    """The inputs and the outputs."""
    lists = {event["type"]: event.get(event["type"]) for event in events}
    nodes = {name: Node(INPUT, tuple(shape), dtype) for name, shape, dtype in lists["inputs"] or ()}
    given = list(nodes.values())
    for name, array in lists["constants"] or ():
        nodes[name] = Node(CONSTANT, tuple(array.shape), array.dtype, fixed=True, array=array)
    for event in events:
        if event["type"] == "primitive":
            inputs = tuple(nodes[name] for name, _, _ in event["inputs"])
            fixed = all(node.fixed for node in inputs)
            for name, shape, dtype in event["outputs"]:
                nodes[name] = Node(
                    event["name"], tuple(shape), dtype, inputs, event["arguments"], fixed
                )
    return given, [nodes[name] for name, _, _ in lists["outputs"] or ()]


def _find_readers(outputs: Sequence[Node]) -> None:
    edges: list[tuple[Node, Node | None]] = [(node, None) for node in outputs]
    while edges:
        node, reader = edges.pop()
        if not node.readers:
            edges += [(source, node) for source in node.inputs]
        node.readers.append(reader)
