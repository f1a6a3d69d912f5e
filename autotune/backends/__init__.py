"""Detects this machine's back end: Metal, CUDA or the CPU."""

from functools import cache
from importlib import import_module

import mlx.core as mx

from autotune.backends.backend import Backend


@cache
def current() -> Backend:
    """Return this machine's GPU, or its CPU when it has none."""
    name = "metal" if mx.metal.is_available() else "cuda" if mx.cuda.is_available() else "cpu"
    backend: Backend = import_module(f"{__name__}.{name}").detect()
    return backend
