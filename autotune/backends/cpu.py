"""Detects the CPU back end. It has no kernels, so it searches only the rewrites."""

import ctypes
import os
import platform
from pathlib import Path

import mlx.core as mx

from autotune.backends import device
from autotune.backends.backend import Backend, Limits
from autotune.backends.device import Device, Environment

# Rotating weights past a typical last-level cache is enough; virtual machines misreport theirs.
_CACHE_BYTES = 32 * 2**20


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def detect() -> Backend:
    info = mx.device_info(mx.cpu)
    return Backend(
        Device("cpu", str(info["device_name"]), str(info["architecture"]), os.cpu_count() or 0),
        Environment(mlx=mx.__version__, os=device.operating_system(), blas=_blas()),
        Limits(memory_bytes=device.memory_bytes(), cache_bytes=_CACHE_BYTES),
    )


def _blas() -> str:
    """Name the library that runs MLX's float32 products. Preloading another changes the winners."""
    if platform.system() == "Darwin":
        return "Accelerate"
    process = ctypes.CDLL(None)
    # The dynamic linker looks in the process's global scope first, then in MLX's own libraries.
    for scope in (process, ctypes.CDLL(mx.__file__)):
        symbol, info = getattr(scope, "cblas_sgemm", None), _SymbolInfo()
        if symbol and process.dladdr(symbol, ctypes.byref(info)):
            return Path(os.fsdecode(info.file)).resolve().name
    return "unknown"
