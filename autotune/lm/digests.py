"""Names a captured step by all that its checks depend on, so that their receipts can be found."""

from collections.abc import Iterable, Sequence
from types import CodeType
from typing import Any

import mlx.core as mx

from autotune.compiler.graph import CONSTANT, Call, Graph, Node
from autotune.dispatch import receipts
from autotune.errors import Fallback

# The arguments of these only restate shapes.
_SHAPING = frozenset({"Reshape", "Broadcast", "Full", "Arange"})
_SAMPLED_WEIGHTS, _SAMPLED_VALUES = 4, 16


def of_code(codes: Iterable[CodeType]) -> str:
    """Name some functions, with the releases of MLX and of our own code that they run on."""
    described = sorted(repr(_plain(code)) for code in codes)
    return receipts.name(described, mx.__version__, receipts.of_our_code())


def _plain(value: Any) -> Any:
    """Give code, or one of its constants, in a form whose `repr` is the same in every process."""
    if isinstance(value, CodeType):
        return value.co_qualname, value.co_code, value.co_names, *map(_plain, value.co_consts)
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def of_step(graph: Graph, weights: Sequence[mx.array]) -> str:
    """Name a step's operations, settings and weights, but not its batch's or its buffers' size."""
    nodes = [*graph.inputs, *graph.nodes]
    places = {node: index for index, node in enumerate(nodes)}.__getitem__
    dtypes = {dtype: str(dtype) for dtype in {node.dtype for node in nodes}}
    outline = [(n.kind, dtypes[n.dtype], _settings(n), *map(places, n.inputs)) for n in nodes]
    shapes = [weight.shape for weight in weights]
    return receipts.name(outline, shapes, _sample(weights), of_code(()))


def _settings(node: Node) -> Any:
    if type(arguments := node.arguments) is Call:
        return [value for name, value in arguments.named.items() if name != "capacity"]
    if node.kind == CONSTANT:
        return None if node.shape else arguments.item()
    return None if node.kind in _SHAPING else arguments[0] if node.kind == "Slice" else arguments


def _sample(weights: Sequence[mx.array]) -> Any:
    """Read a few values, which tell a model from another of its architecture."""
    floats = [w for w in weights if w.ndim > 1 and w.size and mx.issubdtype(w.dtype, mx.floating)]
    chosen = floats[:: len(floats) // _SAMPLED_WEIGHTS + 1]
    rows = [w[(slice(1),) * (w.ndim - 1)][..., :_SAMPLED_VALUES].reshape(-1) for w in chosen]
    try:
        # Reading a view would move its whole weight to the host's memory on CUDA.
        return rows and mx.concatenate(rows * 2).tolist()
    except (RuntimeError, ValueError) as error:
        raise Fallback.after("its weights could not be read", error) from None
