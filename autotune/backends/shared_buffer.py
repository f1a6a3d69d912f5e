"""Packs several results of a launch into one buffer, which a later launch can take whole.

MLX lists a launch's inputs anew for each of its outputs, so at every replay a second output costs
the host half as much as a second launch. Each piece is a view of the buffer, and right for any
reader. A view costs the host as much, but MLX drops those that nothing reads.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import accumulate
from math import prod
from typing import NamedTuple

import mlx.core as mx

from autotune.backends.backend import Shape

# `PIECE_ALIGNMENT` in kernels/cuda/elements.cuh: a line of the cache. It also keeps a buffer on the
# card, since MLX puts arrays of up to 8 bytes in the host's memory, where reads are slow.
_ALIGNMENT = 128


class Place(NamedTuple):
    """Where a dense array lies. `start` is in bytes."""

    buffer: mx.array
    start: int = 0


# By each piece's `id`, with the piece itself, so that no other array can take that id.
_places: ContextVar[dict[int, tuple[mx.array, Place]] | None] = ContextVar("places", default=None)


@contextmanager
def tracking() -> Iterator[None]:
    """Let `place` find the pieces cut in this block. None may be changed in place, as by `+=`."""
    token = _places.set({})
    try:
        yield
    finally:
        _places.reset(token)


def starts(shapes: Sequence[Shape], dtypes: Sequence[mx.Dtype]) -> list[int]:
    """Return the byte at which each piece starts, and then the size of the buffer."""
    sizes = (prod(shape) * dtype.size for shape, dtype in zip(shapes, dtypes, strict=True))
    return list(accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))


def buffer_shape(shapes: Sequence[Shape], dtypes: Sequence[mx.Dtype]) -> Shape:
    """Return the shape of a buffer for these pieces, in the first one's dtype."""
    return (starts(shapes, dtypes)[-1] // dtypes[0].size,)


def cut(buffer: mx.array, shapes: Sequence[Shape], dtypes: Sequence[mx.Dtype]) -> list[mx.array]:
    typed = {dtype: buffer if dtype == buffer.dtype else buffer.view(dtype) for dtype in dtypes}
    return [
        _noted(mx.as_strided(typed[dtype], shape, offset=start // dtype.size), Place(buffer, start))
        for shape, dtype, start in zip(shapes, dtypes, starts(shapes, dtypes), strict=False)
    ]


def reshaped(array: mx.array, shape: Shape) -> mx.array:
    """Reshape an array, and keep track of its buffer if it is a piece."""
    found = place(array)
    return array.reshape(shape) if found.buffer is array else _noted(array.reshape(shape), found)


def place(array: mx.array) -> Place:
    """Return a tracked piece's buffer and offset. Any other array is its own buffer."""
    known = (_places.get() or {}).get(id(array))
    return known[1] if known else Place(array)


def as_inputs(arrays: Sequence[mx.array]) -> list[mx.array]:
    """Replace each piece that starts its buffer with that buffer, so that MLX drops the view."""
    if not _places.get():
        return list(arrays)
    places = zip(arrays, map(place, arrays), strict=True)
    return [array if start else buffer for array, (buffer, start) in places]


def _noted(piece: mx.array, found: Place) -> mx.array:
    if (places := _places.get()) is not None:
        places[id(piece)] = piece, found
    return piece
