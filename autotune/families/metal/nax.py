"""Decides whether a Mac's matrix units may be used, by its chip, its system and a probe."""

import platform
import re
from dataclasses import replace
from functools import cache

import mlx.core as mx
import numpy as np

from autotune import backends
from autotune.backends import chips, metal
from autotune.backends.backend import Backend

_FIRST_GENERATION = 17
# macOS 26.2. An old Python is told a false version of macOS, but never of the kernel.
_FIRST_DARWIN = (25, 2)
_FIRST_MACOS = 26
_PROBE = "metal/nax_probe.metal"
_PROBE_BODY = """
autotune::probe<half>(a, b, c, results, int(thread_index_in_simdgroup));
autotune::probe<bfloat16_t>(a, b, c, results + 4 * 512, int(thread_index_in_simdgroup));
"""


def why_unsupported(backend: Backend, dtype: str) -> str | None:
    """Say why operands of this type cannot go through the matrix units, or return None."""
    rounding = "the matrix units would round float32 operands" if dtype == "float32" else None
    return _device_unsupported(backend) or rounding


@cache
def _device_unsupported(backend: Backend) -> str | None:
    # What MLX itself may use is no guide: its wheel for macOS 15 has no NAX kernels.
    if chips.of_device(backend.device, backend.environment).generation < _FIRST_GENERATION:
        return "it needs the matrix units of an M5 or later"
    here = _is_this_mac(backend)
    release, first = (
        (platform.release(), _FIRST_DARWIN) if here else (backend.environment.os, (_FIRST_MACOS,))
    )
    if tuple(map(int, re.findall(r"\d+", release))) < first:
        return "it needs macOS 26.2 or later"
    return _probe(replace(backend, poison=True)) if here or backend.simulated else None


def _is_this_mac(backend: Backend) -> bool:
    """Tell whether the back end is this machine's GPU, and not a description of another."""
    real = mx.metal.is_available() and not backend.simulated
    return real and backend.device == backends.current().device


@cache
def _probe(backend: Backend) -> str | None:
    """Multiply small whole numbers, which every type holds exactly, and say what went wrong."""
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-9, 10, (16, n)).astype(np.float32) for n in (16, 32, 32))
    known = metal.declarations({}, {"SIMDGROUPS": 1})
    kernel = metal.build(backend, _PROBE, known, _PROBE_BODY, ("a", "b", "c"), ["results"], 32)
    try:
        (results,) = kernel([*map(mx.array, (a, b, c))], [(8, 16, 32)], mx.float32, (), (1, 1))
        # Handed straight to NumPy, an array that fails to evaluate would end the process.
        mx.eval(results)
    except (RuntimeError, ValueError) as error:
        return f"a probe of the matrix units failed: {metal.error_lines(str(error))}"
    if not (np.array(results) == a @ b + c).all():
        return "a probe found that this chip's matrix units have another lane layout"
    return None
