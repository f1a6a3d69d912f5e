"""Shows that a step on stand-ins is the step that the model's code takes on its real caches.

A stand-in differs from a real cache in three ways: it hands out spare slots, its capacity can be
counted, and its offset is an array. The error from any of them can be as small as rounding, so
each is tested by itself, on short buffers, where all else is the same to the last bit.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import chain
from types import CodeType
from typing import Any

import mlx.core as mx

from autotune.compiler import check, executor
from autotune.compiler.capture import observe, words
from autotune.compiler.graph import CONSTANT, INPUT, Call, Graph, Node
from autotune.dispatch import receipts
from autotune.errors import Fallback
from autotune.lm import caches as inputs
from autotune.lm import digests, standins
from autotune.lm.adapters import Adapter, Move
from autotune.lm.caches import Caches
from autotune.lm.reads import Reads
from autotune.lm.step import Step

COUNTS_KEYS = "its code counts its cache's keys, and a replay would count spare slots too"
READS_SPARE = "its code reads past its cache's mask, where a replay has spare slots"
NEEDS_NUMBER = "its code treats its cache's offset as a number, and a replay's is an array"
# Longer than any step, and prime, so that no other axis is likely to be as long.
_SHORT, _OTHER = 19, 23
_POISON = 64
# The tokens of each step with which an adapter is tried. They fill a ring of five, and wrap it.
_SCRIPT, _RING, _WINDOW, _WIDTH = (2, 1, 1, 1, 1, 3, 1, 1), 5, 3, 32

# Captures the step on these arrays for its caches, and with these numbers for offsets, if any.
Capture = Callable[[Sequence[mx.array], Sequence[int] | None], Step]


def rehearse(
    step: Step, capture: Capture, caches: Caches, given: list[mx.array], tokens: int
) -> None:
    """Raise a `Fallback` unless the step is the same on stand-ins as on real caches."""
    lengths = {node.shape[2] for node in step.graph.of_kind(standins.WRITE)}
    slots = _OTHER if _SHORT in lengths else _SHORT
    clean, poisoned = (_short_inputs(caches, tokens, slots, spare) for spare in (0, _POISON))
    short = capture(clean, None)
    if not _are_in_step(short.graph, step.graph, slots, lengths):
        raise Fallback(COUNTS_KEYS)

    def results(captured: Step, arrays: list[mx.array]) -> list[mx.array]:
        graph, weights = captured.graph, [slot.array for slot in captured.slots]
        outputs = executor.build(graph, [*given, *arrays, *weights])
        # A buffer's last slots are spare, and hold what they were given.
        cut = (slots in array.shape[2:3] and array.ndim == 4 for array in outputs)
        return [a[:, :, : tokens + 1] if c else a for a, c in zip(outputs, cut, strict=True)]

    wanted = results(short, clean)
    if not all(map(partial(mx.array_equal, equal_nan=True), results(short, poisoned), wanted)):
        raise Fallback(READS_SPARE)
    reads_offset = any(not node.shape for node in short.graph.of_kind(standins.OFFSET))
    if not (reads_offset or tests_offsets(caches)):
        return
    found = results(capture(clean, list(map(caches.offset, caches.groups))), clean)
    if not check.agree(found, wanted):
        raise Fallback(NEEDS_NUMBER)


def tests_offsets(caches: Caches) -> bool:
    """Say whether the model may take another path with a stand-in's offset than with a number."""
    return any(g.adapter.front.tests_offsets and not g.adapter.batched for g in caches.groups)


def _short_inputs(caches: Caches, tokens: int, slots: int, spare: int) -> list[mx.array]:
    """Give `Caches.inputs` for buffers that hold one key, and `spare` after the step's rows."""
    arrays: list[mx.array] = []
    for group in caches.groups:
        arrays += inputs.scalars(Move(1, tokens + 1, slots, {}), 1, caches.offset(group))
        for offsets in (group.advanced or group.positions)[:1]:
            arrays += offsets, mx.zeros_like(offsets)
        for buffer in group.buffers:
            first = mx.arange(slots)[:, None] == 0
            arrays.append(mx.where(first, buffer[:, :, :1] != 0, spare).astype(buffer.dtype))
    return arrays + caches.state_arrays()


def _are_in_step(short: Graph, long: Graph, slots: int, lengths: Collection[int]) -> bool:
    """Say whether two graphs are the same, but for the length of their buffers."""
    ours, theirs = ([*graph.inputs, *graph.nodes] for graph in (short, long))
    if len(ours) != len(theirs):
        return False
    twins = dict(zip(ours, theirs, strict=True))

    def alike(a: Any, b: Any) -> bool:
        if isinstance(a, Call):
            return isinstance(b, Call) and alike([*a.named.items()], [*b.named.items()])
        if isinstance(a, list | tuple) and isinstance(b, list | tuple):
            return len(a) == len(b) and all(map(alike, a, b))
        numbers = isinstance(a, int | float) and isinstance(b, int | float)
        return bool(a == b or (numbers and any(a * length == b * slots for length in lengths)))

    def same(a: Node, b: Node) -> bool:
        if (a.kind, a.dtype, [*map(twins.get, a.inputs)]) != (b.kind, b.dtype, [*b.inputs]):
            return False
        if a.kind == CONSTANT:
            return bool(mx.array_equal(a.arguments, b.arguments, equal_nan=True))
        return alike(a.shape, b.shape) and (a.kind == INPUT or alike(a.arguments, b.arguments))

    return all(map(same, ours, theirs))


def try_adapter(adapter: Adapter, reads: Reads) -> None:
    """Take a real cache of this kind through some steps, and compare it with its adapter.

    The cache's code runs each time, for `reads` to see. The comparison is made once for that code.
    """

    def run(compares: bool) -> list[Any]:
        return observe(lambda: [*chain(*_scripted(adapter, compares))], reads, codes)

    codes: dict[int, CodeType] = {}
    reads.names.update(words(_scripted.__code__))
    run(compares=False)
    declared = adapter.kind, adapter.front.offsets_in_place
    if receipts.exists(receipt := receipts.name(declared, digests.of_code(codes.values()))):
        return
    # Not on the CPU: `mx.stream` sets the default device of every thread.
    mx.eval(pairs := run(compares=True))
    if not all(_plain(a) == _plain(b) for a, b in pairs):
        raise Fallback(f"this release's {adapter.kind.__name__} is not the one that replay knows")
    receipts.keep(receipt)


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, mx.array) else value


def _scripted(adapter: Adapter, compares: bool) -> Iterator[list[tuple[Any, Any]]]:
    """Give, for each step, pairs of what the adapter foresaw and what the real cache did."""
    settings = {"max_size": _RING, "group_size": _WIDTH}
    named = {name: settings[name] for name in adapter.settings if name in settings}
    cache = adapter.kind(**named, **({"left_padding": [1]} if adapter.batched else {}))
    cache.update_and_fetch(*mx.zeros((2, 1, 1, 1, _WIDTH)))
    for mark, tokens in enumerate(_SCRIPT, 1):
        first = cache.keys if adapter.parts == 1 else cache.keys[0]
        padding = cache.left_padding.__copy__() if adapter.batched else 0
        try:
            move = adapter.move(cache, first.shape[2], tokens, 0)
        except Fallback:
            move = None
        offset, make_mask, windows = cache.offset, cache.make_mask, (None, _WINDOW)
        masks = [make_mask(tokens, return_array=True, window_size=w) for w in windows]
        keys, _ = cache.update_and_fetch(*mx.full((2, 1, 1, tokens, _WIDTH), float(mark)))
        if move is None or not compares:
            continue
        keys = keys if adapter.parts == 1 else mx.dequantize(*keys, cache.group_size, cache.bits)
        marked = mx.round(keys[0, 0, :, 0]) == mark
        pairs: list[Any] = [
            ([move.row <= i < move.row + tokens for i in range(move.length)], marked)
        ]
        pairs += [(value, vars(cache)[name]) for name, value in move.counters.items()]
        if adapter.batched:
            pairs.append((padding + move.shift, cache.left_padding.__copy__()))
            pairs.append((adapter.front.offsets_in_place, cache.offset is offset))
        for window, mask in zip(windows, masks, strict=True):
            ours = standins.mask_of(adapter, move, tokens, padding, window or _RING * adapter.ring)
            theirs = mx.ones(move.length, mx.bool_) if mask is None else mask
            pairs.append((ours.reshape(-1), mx.broadcast_to(theirs, ours.shape).reshape(-1)))
        yield pairs
