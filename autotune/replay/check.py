"""Checks a replayed step against the model's own code, without a second copy of the cache."""

from collections.abc import Iterator, Sequence

import mlx.core as mx

from autotune.replay.adapters import Move
from autotune.replay.caches import Caches, state_of

# In the spare slots, so that a step that looks past its mask comes out far off.
POISON = 64.0
# Relative errors in norm. Rounding adds up over the layers, and GPUs multiply float32 as TF32.
_HALF_TOLERANCE, _FLOAT_TOLERANCE = 0.1, 0.01
_SMALL = 2**16


def written(caches: Caches, moves: Sequence[Move], tokens: int, outputs: list[mx.array]) -> list:
    """What a step's `outputs` add to the caches. It takes them out of the list.

    They are copies, since the caches still hold the originals. Evaluating them in order, and
    keeping only their new rows, frees each layer's copy before the next one is made.
    """
    kept: list[mx.array] = []
    for group, move in zip(caches.groups, moves, strict=True):
        if group.adapter.batched:
            kept += outputs.pop(0), outputs.pop(0)
        kept += [_rows(outputs.pop(0), move, tokens) for _ in group.buffers()]
    kept += outputs
    outputs.clear()
    return kept


def _rows(buffer: mx.array, move: Move, tokens: int) -> mx.array:
    return mx.take(buffer, mx.array(list(range(move.row, move.row + tokens))), axis=2)


def held(caches: Caches, moves: Sequence[Move], tokens: int) -> Iterator[mx.array]:
    """The same arrays as `written`, from caches that the model's own code has stepped."""
    for group, move in zip(caches.groups, moves, strict=True):
        if group.adapter.batched:
            yield from group.positions()[:2]
        yield from (_rows(buffer, move, tokens) for buffer in group.buffers())
    yield from (a for cache in caches.states for a in state_of(cache) if a is not None)


def counters_agree(caches: Caches, moves: Sequence[Move]) -> bool:
    return all(
        move.counters.items() <= vars(cache).items()
        for group, move in zip(caches.groups, moves, strict=True)
        for cache in group.caches
    )


def difference(found: Sequence[mx.array], wanted: Sequence[mx.array]) -> str | None:
    """How the logits and new rows of a replay differ from the model's own, if beyond rounding."""
    if [(a.shape, a.dtype) for a in found] != [(a.shape, a.dtype) for a in wanted]:
        return "in shape or dtype"
    floats, counters = [], []
    for pair in zip(found, wanted, strict=True):
        if mx.issubdtype(pair[0].dtype, mx.floating):
            floats.append(pair)
        elif pair[0].ndim == 1:  # The others are packed, and rounding may change any of their bits.
            counters.append(pair)
    if not all(a.tolist() == b.tolist() for a, b in counters):
        return "in its offsets"
    half = any(a.dtype != mx.float32 for a, _ in floats)
    for part in (floats[:1], floats[1:]):
        error = _error(*zip(*part, strict=True)) if part else 0
        if not error <= (_HALF_TOLERANCE if half else _FLOAT_TOLERANCE):
            return f"by {error:.0%}"
    return None


def _few(arrays: Sequence[mx.array]) -> list[mx.array]:
    """The small ones as one array, since each operation on each is a launch."""
    small = [array.flatten() for array in arrays if array.size < _SMALL]
    large = [array for array in arrays if array.size >= _SMALL]
    return [mx.concatenate(small), *large] if small else large


def _error(found: Sequence[mx.array], wanted: Sequence[mx.array]) -> float:
    """The relative error in norm. Equal infinities, as in the logits of banned tokens, agree."""
    misses, sizes = [], []
    for ours, theirs in zip(_few(found), _few(wanted), strict=True):
        ours, theirs = ours.astype(mx.float32), theirs.astype(mx.float32)
        misses.append(mx.where(ours == theirs, 0, ours - theirs).square().sum())
        sizes.append(mx.where(mx.isinf(theirs), 0, theirs).square().sum())
    miss, size = (mx.stack(parts).sum() for parts in (misses, sizes))
    return float(mx.sqrt(miss / mx.maximum(size, 1e-30)))
