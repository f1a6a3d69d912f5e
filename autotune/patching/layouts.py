"""Learns whether a dense matrix is a transposed view, which MLX shows only once it is evaluated."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx

from autotune.patching import weight_routes

# An activation may enter two or three products. What enters more is a weight.
_RECURRING = 4
_MOST_SIGHTED = 4096

# By `id`: an array, and how often it was seen. Most are temporary, and never seen again.
_sighted: dict[int, tuple[weakref.ref[object], int]] = {}
_evaluating = True


def probe(matrix: mx.array) -> bool | None:
    """Whether the matrix is stored column by column, or None if it cannot be evaluated.

    A view of the matrix's own memory would move all of it to unified memory on CUDA. A unary
    operation keeps two columns in that order only where they lie in one piece.
    """
    if min(matrix.shape) < 2 or not _evaluating:
        return False
    try:
        view = memoryview(-matrix[:, :2])
    except (ValueError, RuntimeError, BufferError):
        return None
    return view.f_contiguous and not view.c_contiguous


def learn(matrix: mx.array) -> bool | None:
    """`probe`, once for each array."""
    known = weight_routes.notes(matrix)
    if known.transposed is None:
        known.transposed = probe(matrix)
    return known.transposed


def settled(weight: object, layer: object) -> bool:
    """Note one use of a layer's weight, and say whether it is likely to stay.

    A layer's first weight is trusted at once. Each later one must be seen twice as often as the
    one before, so that training, which renews its weights at every step, is never kept waiting.
    """
    if isinstance(weight, mx.array) and id(weight) not in weight_routes.noted:
        history = weight_routes.notes(layer)
        if _sight(weight) < 2**history.weights:
            return False
        history.weights += 1
        weight_routes.notes(weight)
    return True


def recurs(operand: Any) -> bool:
    """Note one use of a right operand, and say whether it is a matrix that keeps coming back."""
    if type(operand) is not mx.array or operand.ndim != 2:
        return False
    return id(operand) in weight_routes.noted or _sight(operand) >= _RECURRING


def _sight(array: object) -> int:
    reference, count = _sighted.get(id(array)) or (None, 0)
    if reference is None or reference() is not array:
        if len(_sighted) >= _MOST_SIGHTED:
            _sighted.clear()
        reference, count = weakref.ref(array), 0
    _sighted[id(array)] = reference, count + 1
    return count + 1


@contextmanager
def unevaluated() -> Iterator[None]:
    """Within this, a matrix that is not known to be transposed is taken not to be."""
    global _evaluating
    earlier, _evaluating = _evaluating, False
    try:
        yield
    finally:
        _evaluating = earlier
