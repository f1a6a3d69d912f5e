"""Shows that a step does not depend on the capacity of its buffers.

Stock hands a model just the keys that it holds, and a trace hands it whole buffers. Code that
counts them, as some does to find a token's position, would count the spare slots too. Its error
can be as small as rounding, so it is found in the step's graph and not in its results.
"""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import mlx.core as mx

from autotune.backends.backend import Shape
from autotune.compiler import graph
from autotune.lm.attending import Attend
from autotune.lm.caches import Layout
from autotune.lm.refusal import Refusal, first_line
from autotune.lm.standins import StandIns
from autotune.ops.attention.operands import Operands
from autotune.patching import hooks

Forward = Callable[[mx.array, StandIns, Attend], mx.array]

COUNTS_KEYS = "its code counts its cache's keys, and a replay would count spare slots too"
# Longer than any step, and prime, so that no other axis is likely to be as long.
_FEW_SLOTS, _MORE_SLOTS = 17, 19
_MOST_POSITIONS = 16
_SHORT = "short signature"


class _Signature(NamedTuple):
    """A graph in two parts: what must stay the same, and arguments, which may hold lengths."""

    fixed: list[Any]
    arguments: list[Any]


@contextmanager
def noting_reads(capacities: Collection[int]) -> Iterator[list[Shape]]:
    """The shapes that the model's code has read, and that may be a buffer's or a mask's."""
    own, found = vars(mx.array)["shape"], []
    read = own.fget

    def shape(array: mx.array) -> Shape:
        sizes: Shape = read(array)
        # Hidden states have three axes, and may be as wide as a buffer is long.
        if len(sizes) in (2, 4, 5) and (sizes[-1] in capacities or sizes[-2] in capacities):
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if caller.startswith(("mlx_lm.", "mlx.")):
                found.append(sizes)
        return sizes

    mx.array.shape = property(shape)
    try:
        yield found
    finally:
        mx.array.shape = own


def require_independent(
    forward: Forward, layout: Layout, inputs: Sequence[mx.array], memo: dict[str, Any]
) -> None:
    """Raises a `Refusal` unless the graph is that of short buffers, but for their length.

    The caller holds the tracing lock. `memo` is kept for steps of this size.
    """
    tokens = inputs[0].shape[1]
    with closing(StandIns(layout, tokens, iter(inputs[1:]))) as caches:
        buffers = (buffer for layer in caches.layers for buffer in layer.buffers())
        slots = {id(buffer): max(buffer.shape[2], _MORE_SLOTS) for buffer in buffers}

    def signature(lengths: dict[int, int]) -> _Signature:
        like = [mx.zeros(_with_slots(a.shape, lengths.get(id(a))), a.dtype) for a in inputs]
        return _signature(forward, layout, like)

    try:
        short = memo[_SHORT] = memo.get(_SHORT) or signature(dict.fromkeys(slots, _FEW_SLOTS))
        long = signature(slots)
    except Refusal:
        raise
    except Exception as error:  # A model's code may raise anything at a stand-in.
        raise Refusal(f"its use of its cache could not be read ({first_line(error)})") from None
    lengths = set(slots.values())
    if short.fixed != long.fixed or not _in_step(short.arguments, long.arguments, lengths):
        raise Refusal(COUNTS_KEYS)


def _with_slots(shape: Shape, slots: int | None) -> Shape:
    return (*shape[:2], slots, *shape[3:]) if slots else shape


def _signature(forward: Forward, layout: Layout, inputs: Sequence[mx.array]) -> _Signature:
    """Of the model's own part of the step. The stand-ins' part is meant to know the capacity."""
    scales: list[float] = []
    own_count = 0

    def attend(call: Operands) -> None:
        scales.append(call.scale)

    def exported(tokens: mx.array, *arrays: mx.array) -> list[mx.array]:
        nonlocal own_count
        with closing(StandIns(layout, tokens.shape[1], iter(arrays))) as caches:
            logits = forward(tokens, caches, attend)
            own_count = len(own := caches.derived())
            return [*own, logits, *caches.stored()]

    with hooks.suspended():
        _, outputs = graph.nodes(exported, inputs)
    ours, reached = set(outputs[:own_count]), list(dict.fromkeys(outputs[own_count:]))
    places = {node: place for place, node in enumerate(reached)}
    found = _Signature([scales], [])
    for node in reached:
        for source in node.inputs:
            if source not in places and source not in ours:
                places[source] = len(reached)
                reached.append(source)
        found.fixed.append((node.kind, [*map(places.get, node.inputs)], _numbers(node)))
        found.arguments.append(node.arguments)
    return found


def _numbers(node: graph.Node) -> str | None:
    """A constant that the model's code may have worked out. Text makes NaN equal to itself."""
    if (array := node.array) is None:
        return None
    most = _MOST_POSITIONS if mx.issubdtype(array.dtype, mx.integer) else 1
    return str(array.tolist() if array.size <= most else array.shape)


def _in_step(short: Any, long: Any, lengths: Collection[int]) -> bool:
    """Whether two arguments are equal, or are each the same multiple of their buffers' length."""
    if isinstance(short, list | tuple) and isinstance(long, list | tuple):
        pairs = zip(short, long, strict=False)
        return len(short) == len(long) and all(_in_step(*pair, lengths) for pair in pairs)
    numbers = isinstance(short, int | float) and isinstance(long, int | float)
    return short == long or (numbers and any(short * n == long * _FEW_SLOTS for n in lengths))
