"""Measures the device's ceilings."""

import time
from collections.abc import Callable

import mlx.core as mx
import numpy as np

from autotune import stock
from autotune.backends.backend import Backend
from autotune.measure import timing
from autotune.ops.ceilings import Ceilings

# Several times the cache, so that a copy measures memory.
_CACHES_COPIED = 8
_GPU_SIZE, _CPU_SIZE = 4096, 512


def measure(backend: Backend) -> Ceilings:
    return Ceilings(_bandwidth(backend), _flops(backend), timing.link_us(backend))


def _bandwidth(backend: Backend) -> float:
    on_gpu = backend.target == mx.gpu
    size = backend.limits.cache_bytes * (_CACHES_COPIED if on_gpu else 2)
    values = mx.ones(min(size, backend.limits.memory_bytes // 32) // 4)
    return 2 * values.nbytes / _best_seconds(backend, mx.negative, values, 16 if on_gpu else 2)


def _flops(backend: Backend) -> float:
    if backend.target == mx.cpu:
        # NumPy's BLAS shows what the processor can do; the one in MLX's wheel may be far slower.
        square = np.random.default_rng(0).random((_CPU_SIZE, _CPU_SIZE), np.float32)
        return 2 * _CPU_SIZE**3 / _fastest(lambda: square @ square)
    # A small Apple GPU would spend longer on the large size than the watchdog allows.
    size = _GPU_SIZE if backend.name == "cuda" else _GPU_SIZE // 2
    matrix = mx.random.normal((size, size), scale=size**-0.5).astype(mx.float16)
    return 2 * size**3 / _best_seconds(backend, lambda y: stock.matmul(y, matrix.T), matrix, 8)


def _best_seconds(
    backend: Backend, step: Callable[[mx.array], mx.array], start: mx.array, most_repeats: int
) -> float:
    """One step's time, in a chain that is no longer than one submission may be."""
    once = _fastest(lambda: mx.eval(step(start)), runs=2)
    repeats = max(1, int(min(most_repeats, backend.limits.batch_seconds / once)))

    def run() -> None:
        values = start
        for _ in range(repeats):
            values = step(values)
        mx.eval(values)

    return _fastest(run) / repeats


def _fastest(run: Callable[[], object], runs: int = 5) -> float:
    """A ceiling is the best that was seen: noise only ever slows a run."""
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return min(times)
