"""What a rule finds in a graph."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import mlx.core as mx

from autotune.ops.problem import Problem
from autotune.replay.fusion.graph import Graph, Node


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


def placeholder(node: Node) -> mx.array:
    """An array of the node's shape and dtype, for checking operands. It is never evaluated."""
    return mx.zeros(node.shape, node.dtype)
