"""A function's dataflow, as MLX exports it, with each intercepted call placed in it."""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any
from weakref import finalize

import mlx.core as mx

from autotune.backends import export
from autotune.backends.backend import Shape
from autotune.compiler.intercept import ELEMENTWISE, SUM, VIEW, Invocation, intercepting

INPUT, CONSTANT = "input", "constant"

# Whether the function that is running has been called only for its graph.
reading = ContextVar("reading", default=False)
_is_fixed = attrgetter("fixed")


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


@dataclass(eq=False, slots=True)
class Site:
    """An intercepted call.

    Attributes:
        index: How many came before it.
        fixed: Those of its operands that depend on no input, as arrays.
        settings: Its arguments that are not arrays.
        call: As it was made. Its arrays are those of the export, and only hold their places.
    """

    index: int
    function: str
    operands: dict[str, Node]
    fixed: dict[str, mx.array]
    settings: dict[str, Any]
    result: Node | None
    call: Invocation


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Graph:
    """`found` keeps what `rule.once` has worked out."""

    inputs: list[Node]
    outputs: list[Node]
    sites: list[Site]
    found: dict[object, Any] = field(default_factory=dict)

    def results(self, *functions: str) -> list[Node]:
        """What calls of these functions gave, where the outputs need it, in order."""
        found = (site.result for site in self.sites if site.function in functions)
        return [node for node in dict.fromkeys(found) if node and node.readers]


def trace(function: Callable[..., Sequence[mx.array]], inputs: Sequence[mx.array]) -> Graph:
    """Nothing is evaluated. Each call's arrays are exported as outputs, which gives their names."""
    calls: list[tuple[Invocation, dict[str, mx.array], bool]] = []
    noted: list[mx.array] = []

    def note(call: Invocation) -> mx.array:
        result = call.stock()
        # A copy is a second handle on one array: `*=` would point the first at another.
        arrays = {n: a.__copy__() for n, a in call.arguments.items() if isinstance(a, mx.array)}
        noted.extend(arrays.values())
        if single := isinstance(result, mx.array):
            noted.append(result.__copy__())
        calls.append((call, arrays, single))
        return result

    def exported(*arrays: mx.array) -> list[mx.array]:
        token = reading.set(True)
        try:
            with intercepting(note):
                outputs = function(*arrays)
        finally:
            reading.reset(token)
        return [*noted, *outputs]

    given, returned = nodes(exported, inputs)
    rest = iter(returned)
    sites = [_site(index, *call, rest) for index, call in enumerate(calls)]
    graph = Graph(given, list(rest), sites)
    finalize(graph, _unlink, [*returned, *_find_readers(graph.outputs)]).atexit = False
    return graph


def _site(
    index: int, call: Invocation, arrays: dict[str, mx.array], single: bool, nodes: Iterator[Node]
) -> Site:
    """It takes the nodes of the call's arrays, and then that of a `single` result."""
    operands, fixed, settings = {}, {}, call.arguments.copy()
    for name, array in arrays.items():
        operands[name] = operand = next(nodes)
        del settings[name]
        if operand.fixed:
            fixed[name] = array
    node = next(nodes) if single else None
    site = Site(index, call.function, operands, fixed, settings, node, call)
    if node and node.site is None and node not in operands.values():
        node.site = site
        # What a call is made of differs between back ends, so rules see it as one node.
        if call.function not in (ELEMENTWISE, SUM, VIEW):
            node.kind, node.inputs = call.function, tuple(operands.values())
    return site


def nodes(
    function: Callable[..., Sequence[mx.array]], arrays: Sequence[mx.array]
) -> tuple[list[Node], list[Node]]:
    """The inputs and the outputs. MLX lists those and the constants before any primitive."""
    by_name: dict[str, Node] = {}
    names: dict[str, list[str]] = {}

    def take(event: export.Event) -> None:
        if (kind := event["type"]) == "primitive":
            inputs = tuple([by_name[each[0]] for each in event["inputs"]])
            fixed = all(map(_is_fixed, inputs))
            for name, shape, dtype in event["outputs"]:
                by_name[name] = Node(event["name"], shape, dtype, inputs, event["arguments"], fixed)
        elif kind == "constants":
            for name, array in event[kind]:
                by_name[name] = Node(CONSTANT, array.shape, array.dtype, (), None, True, array)
        elif kind in ("inputs", "outputs"):
            names[kind] = [each[0] for each in event[kind]]
            if kind == "inputs":
                by_name.update({name: Node(INPUT, *form) for name, *form in event[kind]})

    export.stream(take, function, arrays)
    return [by_name[n] for n in names["inputs"]], [by_name[n] for n in names["outputs"]]


def _find_readers(outputs: Sequence[Node]) -> list[Node]:
    """Gives the nodes that have any."""
    reached = list(dict.fromkeys(outputs))
    for node in outputs:
        node.readers.append(None)
    for node in reached:
        for source in node.inputs:
            if not source.readers:
                reached.append(source)
            source.readers.append(node)
    return reached


def _unlink(nodes: Sequence[Node]) -> None:
    """Their cycles would hold a dropped model's weights until the next full collection."""
    for node in nodes:
        node.site, node.readers = None, []
