"""A problem's arrays on the device, with enough copies of the weights to defeat the cache."""

from dataclasses import dataclass, replace

import mlx.core as mx

from autotune.backends.backend import Backend
from autotune.errors import AutotuneError
from autotune.operands import Operands, Weight, random_operands
from autotune.problem import Problem, cdiv

# A weight is evicted once a few caches' worth of others have been read after it.
_CACHES_ROTATED = 3
_MOST_COPIES = 96


@dataclass(frozen=True)
class Stage:
    """`operands` and `pool` hold equal weights in separate buffers."""

    problem: Problem
    backend: Backend
    operands: Operands
    pool: tuple[tuple[Weight, ...], ...]

    @property
    def past_cache(self) -> bool:
        """Whether every timed product must fetch its weights from memory."""
        return len(self.pool) * self.problem.weight_bytes >= 2 * self.backend.limits.cache_bytes

    def fresh(self, seed: int) -> Operands:
        """The same weights with new activations."""
        # MLX is lazy, so the weights that are replaced here are never computed.
        return random_operands(self.problem, seed)._replace(weights=self.operands.weights)

    def at(self, m: int) -> "Stage":
        """The same weights for another M."""
        moved = replace(self, problem=replace(self.problem, m=m))
        operands = moved.fresh(m)
        mx.eval(operands.arrays)
        return replace(moved, operands=operands)


def build(problem: Problem, backend: Backend, seed: int = 0) -> Stage:
    operands = random_operands(problem, seed)
    mx.eval(operands.arrays)
    copies = [tuple(map(_copy, operands.weights)) for _ in range(_copies(problem, backend) - 1)]
    mx.eval(copies)
    return Stage(problem, backend, operands, (operands.weights, *copies))


def check_fits(problem: Problem, backend: Backend) -> None:
    """Raise unless the problem can be verified and timed in this device's memory."""
    top = problem.key
    # Random values are drawn in float32 from as many random bits; outputs are compared in float32.
    drawn = top.batch * (10 * top.k * (top.n + top.m) + 16 * top.m * top.n)
    needed = drawn * (1 + top.extended) + _copies(top, backend) * top.weight_bytes
    if needed > backend.limits.memory_bytes:
        raise AutotuneError(
            f"{problem} is too big for memory: tuning it needs about {needed / 2**30:,.1f} GiB, "
            f"and {backend.device.name} has {backend.limits.memory_bytes / 2**30:,.1f} GiB"
        )


def _copies(problem: Problem, backend: Backend) -> int:
    wanted = cdiv(_CACHES_ROTATED * backend.limits.cache_bytes, problem.weight_bytes)
    return min(wanted, _MOST_COPIES)


def _copy(weight: Weight) -> Weight:
    return Weight(*(None if part is None else part + 0 for part in weight))
