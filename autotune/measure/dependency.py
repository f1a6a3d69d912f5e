"""Makes each call of a timed chain wait for the last, and reads the GPU's clock."""

from collections.abc import Callable, Sequence
from functools import cache

import mlx.core as mx

from autotune.backends import cuda
from autotune.backends.backend import Backend
from autotune.ops.problem import cdiv

# Gives x again, but only once some outputs are computed. `mx.depends` would not order GPU work.
Link = Callable[[mx.array, Sequence[mx.array]], mx.array]

_THREADS = 256
_PIECE_BYTES = 16


def has_clock(backend: Backend) -> bool:
    return backend.name == "cuda" and not backend.simulated


def for_backend(backend: Backend) -> Link:
    if has_clock(backend):
        return lambda x, outputs: _copy_after(backend, x, outputs)
    # Two elements: the compiler would write a lone scalar into its kernel, and drop the wait.
    keep = mx.ones(2, mx.bool_)
    mx.eval(keep)

    def select(x: mx.array, outputs: Sequence[mx.array]) -> mx.array:
        for y in outputs:
            # An output may have more axes or a wider dtype, which x must not take on.
            x = mx.where(keep[:1], x, y[(slice(1),) * y.ndim].reshape(1).astype(x.dtype))
        return x

    return select


def start_clock(backend: Backend, after: mx.array, wait: mx.array) -> mx.array:
    """Hold the stream for `wait[0]` nanoseconds after `after` is computed, then read the clock."""
    # MLX keeps a lone scalar in the host's memory, which only the last reading can afford.
    return _kernel(backend, "cuda/hold.cu", 1)([after, wait], [(4,)], mx.uint64, (), (1, 1))[0]


def nanoseconds(backend: Backend, after: mx.array, since: mx.array) -> mx.array:
    """Read the GPU's clock once `after` is computed, less `since[0]`."""
    return _kernel(backend, "cuda/clock.cu", 1)([after, since], [(1,)], mx.uint64, (), (1, 1))[0]


def _copy_after(backend: Backend, x: mx.array, outputs: Sequence[mx.array]) -> mx.array:
    kernel = _kernel(backend, "cuda/link.cu", _THREADS, len(outputs))
    blocks = cdiv(x.nbytes, _PIECE_BYTES * _THREADS)
    sizes = divmod(x.nbytes, _PIECE_BYTES)
    # A chain's x is dense, and the outputs are never read. Copying a view would add to the time.
    return kernel([x, *outputs], [x.shape], x.dtype, sizes, (blocks, 1))[0]


@cache
def _kernel(backend: Backend, file: str, threads: int, after: int = 0) -> cuda.Kernel:
    return cuda.build(backend, file, {"AFTER": after}, threads, views=after > 0)
