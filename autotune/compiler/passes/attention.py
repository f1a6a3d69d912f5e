"""The rule for a call of attention by itself."""

from collections.abc import Iterator
from typing import Any

from autotune.compiler.capture import ATTENTION
from autotune.compiler.graph import Graph, Node
from autotune.compiler.passes import rules
from autotune.errors import AutotuneError
from autotune.ops.attention import calls
from autotune.ops.attention.operands import Operands
from autotune.ops.attention.problem import Attention

# The kind of a front end's attention over quantized keys and values.
QUANTIZED = "quantized_attention"
_NAMES = ("q", "k", "v", "scale", "window_size", "mask", "sinks")


def fusions(graph: Graph) -> Iterator[rules.Fusion]:
    for node in graph.of_kind(ATTENTION, QUANTIZED):
        if operands := operands_of(node):
            fusion = rules.Fusion(calls.read, operands, [node])
            # A graph has one length, so cuDNN plans for it only once.
            if not (isinstance(fusion.problem, Attention) and fusion.problem.planned):
                yield fusion


def operands_of(node: Node) -> Any:
    """Give a call's `Operands`, with nodes for arrays, or None if no kernel takes them."""
    named = {name: node.argument(name) for name in node.arguments.named}
    found: Operands
    try:
        if node.kind == QUANTIZED:
            if named.pop("sinks", None):
                return None
            found = calls.quantized_operands_of(**named)
        elif named.pop("force_fused", False) or not node.arguments.has_only(*_NAMES, "force_fused"):
            return None
        else:
            found = calls.operands_of(**{name: named[name] for name in _NAMES if name in named})
    except (AutotuneError, TypeError):
        return None
    return found if all(type(array) is Node for array in found.arrays) else None
