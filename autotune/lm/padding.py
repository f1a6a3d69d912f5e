"""Runs a batch at one of a few sizes, by adding sequences whose results are dropped.

A server's batch changes size whenever a request starts or ends, and each size would need a capture
that takes as long as dozens of steps. A front end batches only sequences that do not affect each
other, so the added ones change nothing for the others.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import mlx.core as mx

from autotune import backends, stock
from autotune.ops.problem import Problem, cdiv, octave

# A tensor core takes eight rows at once, so a few more rows cost a product little.
_LEAST_ROWS, _STRIDE = 4, 16
# The added keys and values may take this share of the device's memory.
_MEMORY_SHARE = 0.05
# Over a short cache, this many steps at a larger size lose about as much time as a capture takes.
_BORROWED_STEPS, _SHORT_CONTEXT = 256, 1024


@dataclass(slots=True)
class Sizes:
    """The sizes at which one model's batches have been replayed.

    Attributes:
        borrowed: By size, the steps that have run at a larger one, after a step of their own size.
        latest: The size of the latest step.
    """

    captured: set[int] = field(default_factory=set)
    borrowed: Counter[int] = field(default_factory=Counter)
    latest: int = 0

    def without_a_capture(self, rows: int, context: int) -> int:
        """Give the batch size to run at: `rows`, or a larger size that is already captured.

        A capture stalls every reply, so at a short context a new size borrows a larger one's
        program for its first steps. A lone step, such as each request's first, never earns its own.
        """
        again, self.latest = rows == self.latest, rows
        larger = min((size for size in self.captured if rows <= size <= _STRIDE), default=rows)
        if larger == rows or context > _SHORT_CONTEXT or self.borrowed[rows] >= _BORROWED_STEPS:
            return rows
        self.borrowed[rows] += again
        return larger


def pays() -> bool:
    """Say whether to pad here. Off CUDA, each row costs time, and a capture only a few steps."""
    return stock.on_cuda()


def size_for(batch: int) -> int:
    """Give the sequences that a batch of so many is padded to: 1, 4, 8, or a multiple of 16."""
    if batch == 1:
        return 1
    return max(_LEAST_ROWS, min(octave(batch)[1], cdiv(batch, _STRIDE) * _STRIDE))


def is_affordable(buffers: Sequence[mx.array], rows: int) -> bool:
    added = sum(buffer.nbytes * (rows / len(buffer) - 1) for buffer in buffers)
    return 0 < added <= _MEMORY_SHARE * backends.current().limits.memory_bytes


def repeated(arrays: Iterable[mx.array], rows: int) -> list[mx.array]:
    """Bring each array's first axis to `rows`."""
    return [
        mx.concatenate([a, mx.broadcast_to(a[-1:], (rows - len(a), *a.shape[1:]))]) for a in arrays
    ]


def unpadded_problems(problems: Iterable[Problem], batch: int, rows: int) -> list[Problem]:
    """Give the problems that a batch would pose in place of those of its padded step."""
    return [p.at(p.size // rows * batch) for p in problems if p.step_tokens == p.size == rows]
