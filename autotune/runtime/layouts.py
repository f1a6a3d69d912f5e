"""Learns whether a dense matrix is a transposed view, which MLX shows only once it is evaluated."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx

from autotune.runtime import identity

# An activation may enter two or three products. What enters more is a weight.
_RECURRING = 4
_MOST_SIGHTED = 4096

# By `id`: an operand, and how often it was seen. Most are temporary, and never seen again.
_sighted: dict[int, tuple[weakref.ref[mx.array], int]] = {}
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
    known = identity.notes(matrix)
    if known.transposed is None:
        known.transposed = probe(matrix)
    return known.transposed


def of_layer(weight: mx.array, layer: object) -> bool | None:
    """Whether a layer's weight is transposed, or None while that is not worth a wait.

    A layer's first weight is probed at once. Each later one must be seen twice as often as the
    one before, so that training, which renews its weights at every step, does not keep waiting.
    """
    known = identity.notes(weight)
    if known.transposed is None:
        history = identity.notes(layer)
        known.sightings += 1
        if known.sightings >> history.probes:
            history.probes += 1
            learn(weight)
    return known.transposed


def recurs(operand: Any) -> bool:
    """Note one use of a right operand, and say whether it is a matrix that keeps coming back."""
    if type(operand) is not mx.array or operand.ndim != 2:
        return False
    address = id(operand)
    if (known := identity.noted.get(address)) and known.transposed is not None:
        return True
    reference, count = _sighted.get(address) or (None, 0)
    if reference is None or reference() is not operand:
        if len(_sighted) >= _MOST_SIGHTED:
            _sighted.clear()
        reference, count = weakref.ref(operand), 0
    _sighted[address] = reference, count + 1
    return count + 1 >= _RECURRING


@contextmanager
def unevaluated() -> Iterator[None]:
    """Within this, a matrix that is not known to be transposed is taken not to be."""
    global _evaluating
    earlier, _evaluating = _evaluating, False
    try:
        yield
    finally:
        _evaluating = earlier
