"""What a rule finds in a graph."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import wraps
from typing import Any, NamedTuple, TypeVar

import mlx.core as mx

from autotune.backends.backend import Shape
from autotune.compiler.graph import Graph, Node
from autotune.ops.problem import Problem


@dataclass(frozen=True, eq=False, slots=True)
class Fusion:
    """A problem whose outputs equal some nodes of a step.

    Attributes:
        arrays: Its `Operands.arrays`. A node among them must be an operand or a result of an
            intercepted call that comes no later than that of the first output.
        outputs: Each is the result of an intercepted call, or else the operand of one.
        replaces: The calls' results that it makes needless. Two fusions that share one are rivals.
    """

    problem: Problem
    arrays: tuple[mx.array | Node, ...]
    outputs: tuple[Node, ...]
    replaces: frozenset[Node]


# Of rivals, the one that saves the most launches comes first.
Rule = Callable[[Graph], Iterable[Fusion]]

Found = TypeVar("Found")
# Any kind of tuple, named or not, from its items.
_make: Callable[..., Any] = tuple.__new__


def once(find: Callable[[Graph], Found]) -> Callable[[Graph], Found]:
    """For what several rules ask of one graph."""

    @wraps(find)
    def kept(graph: Graph) -> Found:
        if find not in graph.found:
            graph.found[find] = find(graph)
        found: Found = graph.found[find]
        return found

    return kept


class _Outline(NamedTuple):
    shape: Shape
    dtype: mx.Dtype


def outline(operands: Any) -> Any:
    """Nested tuples with only the shape and dtype of each node and array.

    Layers that are alike have equal outlines, and so a problem need be read only once.
    """
    if (kind := type(operands)) is Node or kind is mx.array:
        return _make(_Outline, (operands.shape, operands.dtype))
    if isinstance(operands, tuple):
        return _make(kind, [each if each is None else outline(each) for each in operands])
    return operands


def placeholders(outlined: Any) -> Any:
    """Operands with this outline, which are never evaluated."""
    if isinstance(outlined, _Outline):
        return mx.zeros(outlined.shape, outlined.dtype)
    if isinstance(outlined, tuple):
        return _make(type(outlined), map(placeholders, outlined))
    return outlined
