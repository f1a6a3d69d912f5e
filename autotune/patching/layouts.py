"""Learns whether a dense matrix is a transposed view, which MLX shows only once it is evaluated.

What is learnt is kept beside the array, and ends when the array does.
"""

import re
import weakref
from dataclasses import dataclass
from functools import cache, partial

import mlx.core as mx

from autotune.dispatch import probes
from autotune.patching import large_stack

# An activation may enter two or three products. What enters more is a weight.
_RECURRING = 4
_MOST_SIGHTED = 4096
# About a thousand operations, which take milliseconds to walk.
_LONGEST_GRAPH_TEXT = 2**17
_OPERATION = re.compile(r'label ="(\w+)')


@dataclass(slots=True)
class Notes:
    """Notes on one matrix or layer.

    Attributes:
        transposed: Whether the matrix is stored by columns, once that is known.
        guess: Until then, what the last operation of its graph suggests.
        uses: How often its layout has been asked for since it was first noted.
        weights: For a layer, how many weights it has settled on.
    """

    reference: weakref.ref[object]
    transposed: bool | None = None
    guess: bool | None = None
    uses: int = 0
    weights: int = 0


# Both by `id`. Most arrays are temporary, and are sighted a few times but never noted.
noted: dict[int, Notes] = {}
_sighted: dict[int, tuple[weakref.ref[object], int]] = {}
# The shapes of matrices that were found at the end of a long lazy graph, and so are no weights.
_deep_shapes: set[tuple[int, ...]] = set()


def notes(holder: object) -> Notes:
    address = id(holder)
    if found := noted.get(address):
        return found

    # This runs before the address can be used again. Its default outlasts the module's names.
    def erase(_: object, known: dict[int, Notes] = noted) -> None:
        known.pop(address, None)

    return noted.setdefault(address, Notes(weakref.ref(holder, erase)))


def of(matrix: mx.array, layer: object = None) -> bool | None:
    """Note one use of a matrix, and say whether it is a transposed view; None if not known.

    A layer's first weight is looked at at once. Each later one must be seen twice as often as the
    one before, so that training, which renews its weights at every step, is not slowed.
    """
    if (known := noted.get(id(matrix))) is None:
        if matrix.ndim != 2:
            return None
        history = None if layer is None else notes(layer)
        if _sight(matrix) < (2**history.weights if history else _RECURRING):
            return None
        known = notes(matrix)
        if history:
            history.weights += 1
    if known.transposed is None:
        known.uses += 1
        if known.uses.bit_count() == 1 and matrix.shape not in _deep_shapes:
            _look(matrix, known)
    return known.guess if known.transposed is None else known.transposed


def probe(matrix: mx.array) -> bool | None:
    """Tell whether an evaluated matrix is stored by columns; None for a trace's placeholder.

    A view of the matrix's own memory would move all of it to unified memory on CUDA. A unary
    operation keeps two columns in that order only where they lie in one piece.
    """
    return min(matrix.shape) > 1 and _read(matrix)


def _read(matrix: mx.array) -> bool | None:
    try:
        view = memoryview(-matrix[:, :2])
    except (ValueError, RuntimeError, BufferError):
        return None
    return view.f_contiguous and not view.c_contiguous


def _look(matrix: mx.array, known: Notes) -> None:
    if not _graphs_show_views():
        return
    # MLX walks a graph by recursion, and gives no way to learn its depth first.
    if (graph := large_stack.call(partial(probes.graph_text, matrix))) is None:
        return
    if len(graph) > _LONGEST_GRAPH_TEXT:
        _deep_shapes.add(matrix.shape)
    if pending := _last_operation(graph):
        known.guess = pending == "Transpose"
    elif _buffers_show_views():
        known.transposed = probe(matrix)


def _last_operation(graph: str) -> str | None:
    """Name the operation that will make a graph's array, or None if none is pending."""
    found = _OPERATION.search(graph, max(graph.rfind("[label"), 0))
    return found[1] if found else None


# A probe that errs would evaluate a lazy weight, or have a weight copied at every call.
@cache
def _graphs_show_views() -> bool:
    try:
        return _last_operation(probes.graph_text(mx.zeros((2, 2)).T)) == "Transpose"
    except Exception:  # A later MLX may fail in any way.
        return False


@cache
def _buffers_show_views() -> bool:
    rows = mx.array([[0.0, 1.0], [2.0, 3.0]])
    return _read(rows) is False and _read(rows.T) is True


def _sight(array: object) -> int:
    reference, count = _sighted.get(id(array)) or (None, 0)
    if reference is None or reference() is not array:
        if len(_sighted) >= _MOST_SIGHTED:
            _sighted.clear()
        reference, count = weakref.ref(array), 0
    _sighted[id(array)] = reference, count + 1
    return count + 1
