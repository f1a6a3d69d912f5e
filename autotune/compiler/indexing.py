"""Lowers the primitives that read or write part of an array, by Python's indexing."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import mul
from typing import Any

import mlx.core as mx

from autotune.backends.backend import Shape
from autotune.compiler.graph import Node

Inputs = Sequence[mx.array]

# How an update is combined with what it replaces, in the order of MLX's numbers for them.
UPDATES = ("maximum", "minimum", "add", "multiply", None)


def _updated(array: mx.array, index: tuple[Any, ...], update: mx.array, kind: int) -> mx.array:
    if name := UPDATES[kind]:
        return getattr(array.at[index], name)(update)
    array = array.__copy__()
    array[index] = update
    return array


def _slices(starts: Shape, sizes: Shape, strides: Shape) -> tuple[slice, ...]:
    """MLX and Python count the end of a backward slice differently, so it comes from the size."""
    ends = (start + size * step for start, size, step in zip(starts, sizes, strides, strict=True))
    return tuple(map(slice, starts, (end if end >= 0 else None for end in ends), strides))


def dense_strides(shape: Shape) -> list[int]:
    """Give the strides, in elements, of an array with no gaps."""
    return list(accumulate(shape[:0:-1], mul, initial=1))[::-1][: len(shape)]


def takes_rows(source: Shape, axes: Sequence[int], sizes: Shape) -> bool:
    """Say whether each index picks one position on its axis, and all of every other axis."""
    return bool(axes) and sizes == tuple(1 if i in axes else n for i, n in enumerate(source))


def _every_position(axes: Sequence[int], starts: Inputs, sizes: Shape) -> tuple[mx.array, ...]:
    """Give an index on every axis for each element of the blocks that begin at `starts`."""
    given, units, found = dict(zip(axes, starts, strict=True)), (1,) * len(sizes), []
    for axis, size in enumerate(sizes):
        steps = mx.arange(size).reshape(*units[:axis], size, *units[axis + 1 :])
        start = given.get(axis)
        found.append(steps if start is None else start.reshape(*start.shape, *units) + steps)
    return tuple(found)


def _first(axes: Sequence[int], count: int) -> list[int]:
    return [*axes, *(axis for axis in range(count) if axis not in axes)]


def _gather(node: Node, a: Inputs, axes: Sequence[int], sizes: Shape) -> mx.array:
    source, *indices = a
    if not takes_rows(source.shape, axes, sizes):
        return source[_every_position(axes, indices, sizes)].reshape(node.shape)
    order = _first(axes, source.ndim)
    source = source if order == sorted(order) else source.transpose(order)
    return source[indices[0] if len(axes) == 1 else tuple(indices)].reshape(node.shape)


def _scatter(node: Node, a: Inputs, kind: int, axes: Sequence[int]) -> mx.array:
    target, *indices, update = a
    count = update.ndim - target.ndim
    sizes = update.shape[count:]
    if not takes_rows(target.shape, axes, sizes) or list(axes) != list(range(len(axes))):
        return _updated(target, _every_position(axes, indices, sizes), update, kind)
    return _updated(target, tuple(indices), update.squeeze([count + i for i in axes]), kind)


def _scatter_axis(node: Node, a: Inputs, adding: int, axis: int) -> mx.array:
    """MLX numbers a sum 0 here, and a plain write 1."""
    target, indices, update = a
    if adding:
        return mx.put_along_axis(target, indices, update, axis)
    index = list(_every_position((), (), indices.shape))
    index[axis] = indices
    return _updated(target, tuple(index), update, UPDATES.index("add"))


def _masked_scatter(node: Node, a: Inputs) -> mx.array:
    """The primitive has a leading axis, along which each mask has its own values."""
    rows = [_updated(x, mask, new, UPDATES.index(None)) for x, mask, new in zip(*a, strict=True)]
    return mx.stack(rows)


PRIMITIVES: dict[str, Callable[..., Any]] = {
    "DynamicSlice": lambda n, a, axes, sizes: mx.slice(*a, axes, sizes),
    "DynamicSliceUpdate": lambda n, a, axes: mx.slice_update(*a, axes),
    "Gather": _gather,
    "GatherAxis": lambda n, a, axis: mx.take_along_axis(*a, axis),
    "MaskedScatter": _masked_scatter,
    "Scatter": _scatter,
    "ScatterAxis": _scatter_axis,
    "Slice": lambda n, a, starts, ends, strides: a[0][_slices(starts, n.shape, strides)],
    "SliceUpdate": lambda n, a, kind, starts, ends, strides: _updated(
        a[0], _slices(starts, a[1].shape, strides), a[1], kind
    ),
}
