"""Learns how a dense NxK weight is stored, which MLX shows only for an evaluated array."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import mlx.core as mx

from autotune.runtime import identity


def probe(weight: mx.array) -> str | None:
    """The layout: "nt" for rows in order, "nn" for a transposed view, None under a trace.

    A view of the weight's own memory would move all of it to unified memory on CUDA. A unary
    operation keeps the order of two columns only where they lie in one piece, column by column.
    """
    if min(weight.shape) < 2:
        return "nt"
    try:
        view = memoryview(-weight[:, :2])
    except (ValueError, RuntimeError, BufferError):
        return None
    return "nn" if view.f_contiguous and not view.c_contiguous else "nt"


_source: Callable[[mx.array], str | None] = probe


def of(weight: mx.array, layer: object) -> str | None:
    """The layout of a layer's weight, or None while it is not worth a wait for the device.

    A layer's first weight is probed at once. Each later one must be seen twice as often as the
    one before, so that training, which renews its weights at every step, does not keep waiting.
    """
    known = identity.notes(weight)
    if known.layout is None:
        history = identity.notes(layer)
        known.sightings += 1
        if known.sightings >> history.probes:
            known.layout = _source(weight)
            history.probes += 1
    return known.layout


@contextmanager
def stated(source: Callable[[mx.array], str]) -> Iterator[None]:
    """Within this, layouts come from `source` and no weight is evaluated."""
    global _source
    earlier, _source = _source, source
    try:
        yield
    finally:
        _source = earlier
