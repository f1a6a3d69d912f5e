# mypy: allow-untyped-defs
"""Hands some of MLX's calls, on one thread, to a handler that may answer in their place."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import mlx.core as mx

from autotune import stock


class Invocation(NamedTuple):
    """One call of MLX's function `own`. `arguments` has them all by name, defaults included."""

    function: str
    arguments: dict[str, Any]
    own: Callable[..., mx.array]
    positional: tuple[Any, ...]
    keywords: dict[str, Any]

    def stock(self) -> mx.array:
        return self.own(*self.positional, **self.keywords)

    def given(self, arrays: dict[str, mx.array]) -> "Invocation":
        """The same call, with these arrays for the arguments of their names."""
        new = {id(self.arguments[name]): array for name, array in arrays.items()}
        positional = tuple([new.get(id(value), value) for value in self.positional])
        keywords = {name: new.get(id(value), value) for name, value in self.keywords.items()}
        return Invocation(self.function, self.arguments | arrays, self.own, positional, keywords)

    @property
    def arrays(self) -> dict[str, mx.array]:
        return {name: a for name, a in self.arguments.items() if isinstance(a, mx.array)}


Handler = Callable[[Invocation], mx.array]

# A fusion takes effect at its last call, so each way in which one can end is intercepted.
ELEMENTWISE, SUM, TAKE, ROWS = "elementwise", "sum", "take_along_axis", "rows"
VIEW = "view"
# These two are no functions of MLX. They are announced.
APPEND, PAGE = "append", "page"
GATHERS = ("gather_mm", "gather_qmm")


# Each of these has a function's signature, without `stream`: a call that names one is left alone.
def _binary(a, b, /):
    return locals()


def _addmm(c, a, b, /, alpha=1.0, beta=1.0):
    return locals()


def _quantized_matmul(
    x, w, /, scales, biases=None, transpose=True, group_size=None, bits=None, mode="affine"
):
    return locals()


def _dequantize(
    w, /, scales, biases=None, group_size=None, bits=None, mode="affine", global_scale=None,
    dtype=None,
):  # fmt: skip
    return locals()


def _view(a, /, *sizes_or_axes):
    return {"a": a}


def _sum(a, /, axis=None, keepdims=False):
    return locals()


def _take_along_axis(a, /, indices, axis=None):
    return locals()


def _rows(table, indices, /):
    if not isinstance(indices, mx.array):
        raise TypeError("only indexing by one array is intercepted")
    return locals()


def _rms_norm(x, weight, eps):
    return locals()


def _rope(a, dims, *, traditional, base, scale, offset, freqs=None):
    return locals()


def _gather_mm(a, b, /, lhs_indices=None, rhs_indices=None, *, sorted_indices=False):
    return locals()


def _gather_qmm(
    x, w, /, scales, biases=None, lhs_indices=None, rhs_indices=None, transpose=True,
    group_size=None, bits=None, mode="affine", global_scale=None, *, sorted_indices=False,
):  # fmt: skip
    return locals()


class _Place(NamedTuple):
    owner: Any
    attribute: str
    own: Callable[..., mx.array]
    function: str
    bind: Callable[..., dict[str, Any]]


_PLACES = (
    _Place(mx, "matmul", stock.matmul, "matmul", _binary),
    _Place(mx.array, "__matmul__", stock.matmul_operator, "matmul", _binary),
    _Place(mx, "addmm", stock.addmm, "addmm", _addmm),
    _Place(mx, "quantized_matmul", stock.quantized_matmul, "quantized_matmul", _quantized_matmul),
    _Place(mx, "dequantize", mx.dequantize, "dequantize", _dequantize),
    _Place(mx, "gather_mm", stock.gather_mm, "gather_mm", _gather_mm),
    _Place(mx, "gather_qmm", stock.gather_qmm, "gather_qmm", _gather_qmm),
    _Place(mx, "sum", mx.sum, SUM, _sum),
    _Place(mx.array, "sum", mx.array.sum, SUM, _sum),
    _Place(mx, "take_along_axis", mx.take_along_axis, TAKE, _take_along_axis),
    _Place(mx.array, "__getitem__", mx.array.__getitem__, ROWS, _rows),
    _Place(mx.array, "reshape", mx.array.reshape, VIEW, _view),
    _Place(mx.array, "transpose", mx.array.transpose, VIEW, _view),
    _Place(mx.fast, "rms_norm", stock.rms_norm, "rms_norm", _rms_norm),
    _Place(mx.fast, "rope", stock.rope, "rope", _rope),
    *(_Place(*place, own, ELEMENTWISE, _binary) for place, own in stock.ELEMENTWISE.items()),
)


_handler: ContextVar[Handler | None] = ContextVar("handler", default=None)


def announce(function: str, own: Callable[[], mx.array], arguments: dict[str, Any]) -> mx.array:
    """Make a call of our own as if it had been intercepted."""
    call = Invocation(function, arguments, own, (), {})
    return (_handler.get() or Invocation.stock)(call)


@contextmanager
def intercepting(handler: Handler) -> Iterator[None]:
    """A function that the program has replaced with its own is left as it is."""
    thread = threading.get_ident()
    answering = False

    def answer(call: Invocation) -> mx.array:
        """The handler's own calls are no part of the step."""
        nonlocal answering
        answering = True
        try:
            return handler(call)
        finally:
            answering = False

    def hook(place: _Place) -> Callable[..., mx.array]:
        _, _, own, function, bind = place

        def call(*arguments: Any, **keywords: Any) -> mx.array:
            # Judging a winner in mid-step makes calls too, but only the first time.
            ours = sys._getframe(1).f_globals.get("__name__", "").startswith("autotune.")
            if ours or answering or threading.get_ident() != thread:
                return own(*arguments, **keywords)
            try:
                named = bind(*arguments, **keywords)
            except TypeError:
                return own(*arguments, **keywords)
            return answer(Invocation(function, named, own, arguments, keywords))

        return call

    with ExitStack() as stack:
        stack.callback(_handler.reset, _handler.set(answer))
        for place in _PLACES:
            if getattr(place.owner, place.attribute) is place.own:
                stack.callback(setattr, place.owner, place.attribute, place.own)
                setattr(place.owner, place.attribute, hook(place))
        yield
