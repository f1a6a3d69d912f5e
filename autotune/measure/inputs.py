"""Makes a problem's arrays, with enough copies of the weights to defeat the cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from autotune.backends.backend import Backend
from autotune.errors import AutotuneError
from autotune.ops import registry as operations
from autotune.ops.operation import Operands
from autotune.ops.problem import Problem, cdiv

# A weight is evicted once a few caches' worth of others have been read after it.
_CACHES_ROTATED = 3
_MOST_COPIES, _FEW_COPIES, _HOPELESS = 96, 4, 16


@dataclass(frozen=True)
class Inputs:
    """A problem's operands. The `pool` cycles through `copies` equal sets of weights."""

    problem: Problem
    backend: Backend
    pool: tuple[Operands, ...]
    copies: int

    @property
    def operands(self) -> Operands:
        return self.pool[0]

    @property
    def past_cache(self) -> bool:
        """Whether every timed call must fetch its weights from memory."""
        return self.copies * self.problem.weight_bytes >= 2 * self.backend.limits.cache_bytes

    def fresh(self, seed: int) -> Operands:
        """Draw new activations for the same weights."""
        operands: Operands = operations.of(self.problem).inputs(self.problem, seed, self.operands)
        return operands

    def at(self, size: int) -> "Inputs":
        """Make the inputs for another size, with the same weights if it can use them."""
        problem = self.problem.at(size)
        if problem.weight_bytes != self.problem.weight_bytes:
            # As with a cache of keys, these grow with the size, and so do the copies needed.
            return build(problem, self.backend, size)
        return _drawn(problem, self.backend, self.pool[: self.copies], size)


def build(problem: Problem, backend: Backend, seed: int = 0) -> Inputs:
    operation = operations.of(problem)
    first = operation.inputs(problem, seed, None)
    mx.eval(first.arrays)
    # MLX is lazy, so only the copies that the operation takes over are ever made.
    copies = (
        operation.unflatten(problem, [_copy(array) for array in first.arrays])
        for _ in range(_copies(problem, backend) - 1)
    )
    return _drawn(problem, backend, (first, *copies), seed)


def _drawn(problem: Problem, backend: Backend, copies: Sequence[Operands], seed: int) -> Inputs:
    draw, count = operations.of(problem).inputs, len(copies)
    turns = range(min(count * problem.variants, _MOST_COPIES))
    pool = tuple(draw(problem, seed + turn, copies[turn % count]) for turn in turns)
    # A chain takes its first array from `operands` alone.
    mx.eval(pool[0].arrays, [operands.arrays[1:] for operands in pool])
    return Inputs(problem, backend, pool, count)


def why_too_big(problem: Problem, backend: Backend) -> str | None:
    """Say why the problem cannot be verified and timed in this device's memory, or None."""
    top = problem.compiled
    needed = top.tuning_bytes + _copies(top, backend) * top.weight_bytes
    if needed <= backend.limits.memory_bytes:
        return None
    return (
        f"too big for memory: tuning it needs about {needed / 2**30:,.1f} GiB, "
        f"and {backend.device.name} has {backend.limits.memory_bytes / 2**30:,.1f} GiB"
    )


def check_fits(problem: Problem, backend: Backend) -> None:
    if cause := why_too_big(problem, backend):
        raise AutotuneError(f"{problem} is {cause}")


def _copies(problem: Problem, backend: Backend) -> int:
    wanted = cdiv(_CACHES_ROTATED * backend.limits.cache_bytes, problem.weight_bytes)
    # Weights this small are read from the cache however many copies there are.
    return _FEW_COPIES if wanted > _HOPELESS * _MOST_COPIES else min(wanted, _MOST_COPIES)


def _copy(array: mx.array) -> mx.array:
    return array + mx.array(0, array.dtype)
