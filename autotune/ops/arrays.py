"""Declares an operation's arrays once, and derives their order, their checks and random instances.

The declaration is a function from a problem to the operation's own `Operands`, with an `Array`
in place of each array, and None for one that the problem lacks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from math import prod
from operator import itemgetter
from typing import Any, Generic, NamedTuple, TypeVar

import mlx.core as mx

from autotune.backends.backend import Shape
from autotune.errors import AutotuneError
from autotune.ops.problem import Problem

P = TypeVar("P", bound=Problem)
A = TypeVar("A")

NOT_ARRAYS = "an operand is not an MLX array"


class Free(NamedTuple):
    """An axis that may differ between the calls of one entry. Axes of one name must be equal.

    Random operands get the length `drawn`. If that is a tuple, it stands for any number of axes.
    """

    name: str
    drawn: int | Shape


Axes = tuple[int | str | Free, ...]


class Random(NamedTuple):
    """What a draw is given.

    Attributes:
        shape, dtype: Those of the array to make; for a `Joint`, of its first array.
        key: A key for `mx.random` that no other draw gets.
        lent: What earlier operands hold in this place, if that has the right shapes.
    """

    shape: Shape
    dtype: mx.Dtype
    key: mx.array
    seed: int
    lent: Any = None


Draw = Callable[[Random], Any]


def normal(scale: float = 1.0, mean: float = 0.0) -> Draw:
    return lambda r: mx.random.normal(r.shape, loc=mean, scale=scale, key=r.key).astype(r.dtype)


def reused(draw: Draw) -> Draw:
    """Mark a weight or a cache, which new operands take over from earlier ones."""
    return lambda r: draw(r) if r.lent is None else r.lent


def on_device(values: Any) -> mx.array:
    """Make an array as a model's step would. CUDA's MLX leaves in the host's memory an array that
    Python made, and any of up to 8 bytes."""
    array = mx.array(values)
    return mx.concatenate([array.reshape(-1)] * 5)[: array.size].reshape(array.shape)


def waiting_for(x: mx.array, array: mx.array) -> mx.array:
    """Give the array again, but only once x is computed.

    On CUDA a launch that waits for nothing starts ahead of the clock, and would seem to be free.
    """
    return mx.where(x[(slice(1),) * x.ndim].reshape(()), array, array)


@dataclass(frozen=True, eq=False)
class Array:
    """One array of a call.

    Attributes:
        shape: Each axis is a length, a `Free`, or the name of a field of the problem that is free.
            A first axis `"*name"` stands for any number of axes, whose product is that field.
        dtype: The name of its dtype, or several names, of which the first is drawn.
        also: Another shape that it may have.
    """

    shape: Axes
    dtype: str | tuple[str, ...]
    draw: Draw = field(default_factory=normal)
    also: Axes | None = None

    @cached_property
    def dtypes(self) -> list[mx.Dtype]:
        names = [self.dtype] if isinstance(self.dtype, str) else self.dtype
        return [getattr(mx, name) for name in names]


@dataclass(frozen=True, eq=False)
class Joint:
    """A tuple of `Array`s that one `draw` makes together, such as packed words and their scales."""

    parts: tuple[Any, ...]
    draw: Draw


def flatten(operands: tuple[Any, ...]) -> list[mx.array]:
    """List the arrays in nested tuples, in order. None and Python's numbers are passed over."""
    found = []
    for item in operands:
        if item is None or type(item) in (float, int, bool):
            continue
        if isinstance(item, tuple) and not hasattr(item, "shape"):
            found += flatten(item)
        else:
            found.append(item)
    return found


def resized(problem: P, **free: Any) -> P:
    """Give the problem with each field that is free set to the call's value."""
    return replace(problem, **{n: prod(v) if type(v) is tuple else v for n, v in free.items()})


class Signature(Generic[P, A]):
    """Derives from one declaration all that an operation does with its arrays.

    Args:
        declare: Gives a problem's `Operands`, made of `Array`s. A number in them is a setting,
            named as the problem's field is, and is free as an axis is.
        problem_of: Gives a call's problem, from a problem and the call's free values by name. It
            raises `AutotuneError` if they do not go together.
        finish: Adjusts random operands where one array depends on another.
    """

    def __init__(
        self,
        declare: Callable[[P], A],
        problem_of: Callable[..., P] = resized,
        finish: Callable[[A], A] = lambda operands: operands,
    ) -> None:
        self._declared, self._finish = lru_cache(1024)(declare), finish
        self._builder = lru_cache(1024)(lambda problem: _builder(self._declared(problem)))
        self._same_key = lru_cache(4096)(lambda p, **free: problem_of(p, **free).key == p.key)

    def unflatten(self, problem: P, arrays: Sequence[mx.array]) -> A:
        """Give the operands whose `arrays` these are."""
        operands: A = self._builder(problem)(arrays)
        return operands

    def count(self, problem: P) -> int:
        """Say how many arrays the problem takes."""
        return len(_expanded(self._declared(problem)).arrays)

    def check(self, problem: P, operands: A) -> None:
        """Raise `AutotuneError` with the reason, unless the problem's kernel may be given these.

        Only `.shape` and `.dtype` are read. Calls are counted by reason, so none names a size.
        """
        free: dict[str, Any] = {}
        _bind("", self._declared(problem), operands, free)
        if not self._same_key(problem, **free):
            raise AutotuneError("the arrays are those of another problem")

    def matches(self, problem: P, operands: A) -> bool:
        """Say whether the operands are the problem's, at any size that shares its key."""
        try:
            self.check(problem, operands)
        except AutotuneError:
            return False
        return True

    def zeros(self, problem: P) -> list[mx.array]:
        """Give unevaluated arrays with the shapes and dtypes of random operands, for a trace."""
        arrays = _expanded(self._declared(problem)).arrays
        return [mx.zeros(_drawn_shape(problem, array), array.dtypes[0]) for array in arrays]

    def random(self, problem: P, seed: int, like: A | None = None) -> A:
        """Draw operands, left unevaluated. They take over the `reused` arrays of `like`."""
        return self._finish(
            _draw(problem, self._declared(problem), mx.random.key(seed), seed, like)
        )


def _like(declared: tuple[Any, ...], items: list[Any]) -> Any:
    return tuple.__new__(type(declared), items)


def _expanded(declared: Any) -> Any:
    """Put each `Joint`'s parts in its place."""
    if isinstance(declared, Joint):
        return _expanded(declared.parts)
    return _like(declared, [*map(_expanded, declared)]) if isinstance(declared, tuple) else declared


def _builder(declared: Any) -> Callable[[Sequence[mx.array]], Any]:
    """Make the inverse of `Operands.arrays`. It runs at every call, so the places are found now."""
    declared = _expanded(declared)
    order = declared.arrays
    places = {array: [i for i, same in enumerate(order) if same is array] for array in order}

    def getter(item: Any) -> Callable[[Sequence[mx.array]], Any]:
        if isinstance(item, Array):
            return itemgetter(places[item].pop(0))
        if not isinstance(item, tuple):
            return lambda arrays: item
        getters = [*map(getter, item)]
        return lambda arrays: _like(item, [get(arrays) for get in getters])

    build = getter(declared)

    def counted(arrays: Sequence[mx.array]) -> Any:
        if len(arrays) != len(order):
            raise ValueError(f"the problem takes {len(order)} arrays, not {len(arrays)}")
        return build(arrays)

    return counted


def _bind(name: str, declared: Any, given: Any, free: dict[str, Any]) -> None:
    """Check what is given against its declaration, and note its free values in `free`."""
    if declared is None or given is None:
        if declared is not given:
            state = "left out" if declared is None else "given"
            raise AutotuneError(f"{name} should be {state} for this format")
    elif isinstance(declared, Array):
        _bind_array(name, declared, given, free)
    elif isinstance(declared, Joint):
        _bind(name, declared.parts, given, free)
    elif not isinstance(declared, tuple):
        free[name] = given
    elif len(declared) != len(given):
        raise AutotuneError(f"{name} should be {len(declared)} arrays for this format")
    else:
        names = getattr(declared, "_fields", None) or [""] * len(declared)
        for own, part, item in zip(names, declared, given, strict=True):
            if part is not None or item is not None:
                _bind(f"{name}.{own}".strip("."), part, item, free)


def _bind_array(name: str, declared: Array, given: Any, free: dict[str, Any]) -> None:
    try:
        shape, dtype = tuple(given.shape), given.dtype
    except AttributeError:
        raise AutotuneError(NOT_ARRAYS) from None
    if not (_fits(declared.shape, shape, free) or _fits(declared.also, shape, free)):
        raise AutotuneError(f"the shape of {name} does not fit the other arrays, or is broadcast")
    if dtype not in declared.dtypes:
        found, wanted = (str(each).rpartition(".")[2] for each in (dtype, declared.dtypes[0]))
        raise AutotuneError(f"the dtypes are mixed: {found} for {name}, not {wanted}")


def _fits(axes: tuple[Any, ...] | None, shape: tuple[Any, ...], free: dict[str, Any]) -> bool:
    """Say whether a shape fits these axes. Only if it does are its free lengths noted."""
    if axes is None or axes == shape:
        return axes is not None
    if _is_many(axes[0] if axes else 0) and (count := len(shape) - len(axes) + 1) >= 0:
        shape = (shape[:count], *shape[count:])
    if len(axes) != len(shape):
        return False
    found = dict(free)
    for axis, length in zip(axes, shape, strict=True):
        if type(axis) is not int:
            axis = found.setdefault(axis.name if type(axis) is Free else axis.lstrip("*"), length)
        if axis != length:
            return False
    free |= found
    return True


def _is_many(axis: int | str | Free) -> bool:
    return type(axis.drawn) is tuple if isinstance(axis, Free) else str(axis).startswith("*")


def _drawn_shape(problem: Problem, array: Array) -> Shape:
    shape: list[int] = []
    for axis in array.shape:
        drawn = axis.drawn if isinstance(axis, Free) else axis
        drawn = getattr(problem, drawn.lstrip("*")) if isinstance(drawn, str) else drawn
        shape += drawn if isinstance(drawn, tuple) else [drawn]
    return tuple(shape)


def _draw(problem: Problem, declared: Any, key: mx.array, seed: int, lent: Any) -> Any:
    if isinstance(declared, Array | Joint):
        arrays = flatten((_expanded(declared),))
        shapes = [_drawn_shape(problem, array) for array in arrays]
        lent = lent if [tuple(array.shape) for array in flatten((lent,))] == shapes else None
        return declared.draw(Random(shapes[0], arrays[0].dtypes[0], key, seed, lent))
    if not isinstance(declared, tuple) or not declared:
        return declared
    keys, earlier = mx.random.split(key, len(declared)), lent or [None] * len(declared)
    parts = zip(declared, keys, earlier, strict=True)
    return _like(declared, [_draw(problem, part, own, seed, old) for part, own, old in parts])
