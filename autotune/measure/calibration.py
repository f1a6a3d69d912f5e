"""Measures the device's ceilings: the best rates that it reaches when nothing holds it back."""

import timeit
from collections.abc import Callable

import mlx.core as mx
import numpy as np

from autotune import stock
from autotune.backends.backend import Backend
from autotune.measure import dependency, timing
from autotune.ops.ceilings import Ceilings

# Several times the cache, so that a pass measures memory.
_CACHES_READ = 16
_CPU_SIZE, _GPU_SIZES, _GPU_REPEATS = 768, (2048, 4096, 8192), 8
# The next size takes eight times as long, which must stay well within Metal's watchdog.
_LONG_ENOUGH_SECONDS = 0.002


def measure(backend: Backend) -> Ceilings:
    return Ceilings(_bandwidth(backend), _flops(backend), timing.link_us(backend))


def wake(backend: Backend) -> None:
    """Load the driver and the libraries, which on CUDA takes seconds, with next to no work."""
    square = mx.zeros((64, 64), mx.float16)
    mx.eval(dependency.for_backend(backend)(square, [stock.matmul(square, square.T)]))


def _bandwidth(backend: Backend) -> float:
    """Measure bytes a second by a copy, and by a product, whose reads alone can be faster."""
    on_gpu = backend.target == mx.gpu
    size = backend.limits.cache_bytes * (_CACHES_READ if on_gpu else 2)
    values = mx.ones(min(size, backend.limits.memory_bytes // 32) // 4)
    repeats = 2 * _GPU_REPEATS if on_gpu else 2
    copy = 2 * values.nbytes / _seconds_each(backend, mx.negative, values, repeats)
    if not on_gpu or 2 * values.size < _GPU_SIZES[1] ** 2:
        return copy
    width = _GPU_SIZES[1]
    matrix = mx.zeros((2 * values.size // width, width), mx.float16)
    row = mx.zeros((1, width), mx.float16)
    seconds = _seconds_each(backend, lambda x: stock.matmul(x, matrix.T)[:, :width], row, repeats)
    return max(copy, matrix.nbytes / seconds)


def _flops(backend: Backend) -> float:
    if backend.target == mx.cpu:
        # NumPy's BLAS shows what the processor can do; the one in MLX's wheel may be far slower.
        square = np.ones((_CPU_SIZE, _CPU_SIZE), np.float32)
        return 2 * _CPU_SIZE**3 / _fastest(lambda: square @ square)
    best = 0.0
    for size in _GPU_SIZES:
        seconds = _square_seconds(backend, size)
        best = max(best, 2 * size**3 / seconds)
        if seconds > _LONG_ENOUGH_SECONDS:
            break
    return best


def _square_seconds(backend: Backend, size: int) -> float:
    # Random operands draw so much power that a GPU lowers its clock. Zeros do not.
    matrix = mx.zeros((size, size), mx.float16)
    return _seconds_each(backend, lambda y: stock.matmul(y, matrix.T), matrix, _GPU_REPEATS)


def _seconds_each(
    backend: Backend, step: Callable[[mx.array], mx.array], start: mx.array, most_repeats: int
) -> float:
    """Time one step, in a chain that is no longer than one submission may be."""
    once = _fastest(lambda: mx.eval(step(start)), runs=2)
    repeats = max(1, int(min(most_repeats, backend.limits.batch_seconds / once)))

    def run() -> None:
        values = start
        for _ in range(repeats):
            values = step(values)
        mx.eval(values)

    return _fastest(run) / repeats


def _fastest(run: Callable[[], object], runs: int = 5) -> float:
    """Return the least seconds of a few runs, since noise only ever slows one."""
    return min(timeit.repeat(run, number=1, repeat=runs))
