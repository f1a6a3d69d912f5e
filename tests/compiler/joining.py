"""Switches off MLX's joining of elementwise operations, for which a CPU runs a C++ compiler."""

import ctypes
from pathlib import Path

import mlx.core as mx

NO_FUSE, ENABLED = 2, 3


def set_compile_mode(mode):
    for path in (Path(mx.__file__).parent / "lib").glob("libmlx.*"):
        ctypes.CDLL(str(path))._ZN3mlx4core16set_compile_modeENS0_11CompileModeE(mode)
