"""The arrays and settings of one attention call, and the order of its arrays in a flat call."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from autotune.ops.attention.problem import MOST_KEYS, Attention

# One array, or a quantized cache's packed words, scales and biases.
Cache = tuple[mx.array, ...]


class Operands(NamedTuple):
    """One call. Keys and values may be views with any strides.

    Attributes:
        queries: (batch, heads, rows, head size).
        keys, values: (batch, KV heads, slots, size).
        window: 0 for none.
        mask: Boolean or additive. It broadcasts to (batch, heads, rows, slots).
        sinks: One score for each head, which takes a share of the softmax and has no value.
        bounds: int32 `[start, length, oldest]`, for all sequences or for each. The keys lie at
            positions `start` up to `length`, the last of which belong to the query rows. Position p
            is in slot `(oldest + p) % slots`. Without bounds, every slot holds a key, in order.
    """

    queries: mx.array
    keys: Cache
    values: Cache
    scale: float
    causal: bool = False
    window: int = 0
    mask: mx.array | None = None
    sinks: mx.array | None = None
    bounds: mx.array | None = None

    @property
    def arrays(self) -> list[mx.array]:
        optional = (a for a in (self.mask, self.sinks, self.bounds) if a is not None)
        return [self.queries, *self.keys, *self.values, *optional]

    @property
    def slots(self) -> int:
        return self.keys[0].shape[2]

    @property
    def reach(self) -> int:
        """The window as a kernel takes it: with none, one that is wider than any cache."""
        return min(self.window or MOST_KEYS, MOST_KEYS)

    @property
    def packing(self) -> dict[str, int]:
        """A quantized cache's `bits` and `group_size`, which its shapes give away."""
        words, scales, _ = self.keys
        size = self.queries.shape[3]
        return {"bits": 32 * words.shape[3] // size, "group_size": size // scales.shape[3]}


def unflatten(problem: Attention, arrays: Sequence[mx.array]) -> Operands:
    """The inverse of `Operands.arrays`."""
    parts = 3 if problem.quantization else 1
    rest = iter(arrays[1 + 2 * parts :])
    optional = (next(rest) if p else None for p in (problem.mask, problem.sinks, problem.bounded))
    keys, values = tuple(arrays[1 : 1 + parts]), tuple(arrays[1 + parts : 1 + 2 * parts])
    return Operands(
        arrays[0], keys, values, problem.scale, problem.causal, problem.window, *optional
    )


def stored_shape(call: Operands, value_size: int) -> tuple[int, ...]:
    """A kernel stores rows before heads, so that a model's transpose and reshape copy nothing."""
    batch, heads, rows, _ = call.queries.shape
    # With one row the two orders are the same, and the transpose can be spared.
    return (batch, heads, 1, value_size) if rows == 1 else (batch, rows, heads, value_size)


def as_output(call: Operands, stored: mx.array) -> list[mx.array]:
    """The view of a `stored_shape` array that has the shape of attention's output."""
    return [stored if call.queries.shape[2] == 1 else stored.transpose(0, 2, 1, 3)]
