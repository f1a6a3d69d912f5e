"""Checks a replayed step against the model's own code, without a second copy of the cache."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import mlx.core as mx
import numpy as np

from autotune.lm.adapters import Move
from autotune.lm.caches import Caches, state_of

# In the spare slots, so that a step that looks past its mask comes out far off.
POISON = 64.0
# Relative errors in norm. Rounding adds up over the layers, and GPUs multiply float32 as TF32.
_HALF_TOLERANCE, _FLOAT_TOLERANCE = 0.1, 0.01
_MOST_COMPARED = 2**16
# The copies that exist at once may take this share of the memory that the weights do.
_COPIED_SHARE = 0.01


def written(
    caches: Caches, moves: Sequence[Move], tokens: int, outputs: list[mx.array]
) -> list[mx.array]:
    """What a step's `outputs` add to the caches. It takes them out of the list.

    They are copies, since the caches still hold the originals. Evaluating them in order, and
    keeping only their new rows, frees each layer's copy before the next one is made.
    """
    kept: list[mx.array] = []
    for group, move in zip(caches.groups, moves, strict=True):
        if group.adapter.batched:
            kept += outputs.pop(0), outputs.pop(0)
        if group.paged:
            for keys in group.buffers()[::2]:
                kept += mx.split(outputs.pop(0)[:, :, :tokens], [keys.shape[3]], axis=3)
        else:
            kept += [mx.contiguous(_rows(outputs.pop(0), move, tokens)) for _ in group.buffers()]
    kept += outputs
    outputs.clear()
    return kept


def evaluate(found: Sequence[mx.array], copied_bytes: int, weight_bytes: int) -> None:
    """In as few turns as keep the buffers' copies small, since each turn waits for the device."""
    each = max(int(len(found) * _COPIED_SHARE * weight_bytes) // max(copied_bytes, 1), 1)
    for start in range(0, len(found), each):
        mx.eval(found[start : start + each])


def _rows(buffer: mx.array, move: Move, tokens: int) -> mx.array:
    return buffer[:, :, move.row : move.row + tokens]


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


def _on_the_host(arrays: Sequence[mx.array]) -> np.ndarray:
    """One copy of them all, or of a sample of each long one.

    Copying needs no kernel that MLX would first compile. Nor may NumPy read a cache's own buffer,
    which on CUDA would move it off the device.
    """
    alike = defaultdict(list)
    for array in arrays:
        stride = 1 + array.size // _MOST_COMPARED
        sample = array if stride == 1 and array.ndim else array.flatten()[::stride]
        alike[sample.shape].append(sample)
    # Flattening each view by itself would be one more launch for each.
    joined = [mx.concatenate(samples).flatten() for samples in alike.values()]
    return np.array(mx.concatenate([*joined, joined[0][:1]]).astype(mx.float32), np.float64)


def _error(found: Sequence[mx.array], wanted: Sequence[mx.array]) -> float:
    """The relative error in norm. Equal infinities, as in the logits of banned tokens, agree."""
    ours, theirs = _on_the_host(found), _on_the_host(wanted)
    with np.errstate(all="ignore"):
        miss = np.square(np.where(ours == theirs, 0, ours - theirs)).sum()
        return float(np.sqrt(miss / max(np.square(theirs[np.isfinite(theirs)]).sum(), 1e-30)))
