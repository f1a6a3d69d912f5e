"""Runs our CUDA source on the CPU, so that CI checks its indexing without a GPU."""

import ctypes
import hashlib
import math
import re
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import mlx.core as mx
import numpy as np
import platformdirs

from autotune.backends import sources

_HERE = Path(__file__).parent
_FENCE = 256


class EmulatorError(RuntimeError):
    pass


def launch(
    *, compiled_source, inputs, output_shapes, output_dtypes, scalars, grid, threadgroup, **_
):
    """A drop-in for `mx.fast.precompiled_cuda_kernel` that is given source text."""
    views = [_as_on_a_gpu(array) for array in inputs]
    sizes = [math.prod(s) * d.size for s, d in zip(output_shapes, output_dtypes, strict=True)]
    buffers = [np.full(size + 2 * _FENCE, 0xFF, np.uint8) for size in sizes]
    run(compiled_source, views, [b[_FENCE:] for b in buffers], scalars, grid, threadgroup)
    if any((b[:_FENCE] != 0xFF).any() or (b[-_FENCE:] != 0xFF).any() for b in buffers):
        raise EmulatorError("write out of bounds")
    return [
        mx.array(buffer[_FENCE:-_FENCE]).view(dtype).reshape(shape)
        for buffer, shape, dtype in zip(buffers, output_shapes, output_dtypes, strict=True)
    ]


def run(source, inputs, outputs, scalars, grid, threadgroup, last_block_only=False):
    """The same, in place, on NumPy arrays."""
    readable = [edge for a in inputs for edge in (a.ctypes.data, a.ctypes.data + a.nbytes)]
    values = [*(array.ctypes.data for array in (*inputs, *outputs)), *scalars]
    across = grid[0] // threadgroup[0]
    shape = across, grid[1], threadgroup[0], across * grid[1] - 1 if last_block_only else 0
    if fault := _library(source).launch(_words(values), _words([*readable, 0, 0]), *shape):
        raise EmulatorError(fault.decode())


def _bytes(array):
    unsigned = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32}[array.itemsize]
    return np.ascontiguousarray(memoryview(array.view(unsigned))).reshape(-1).view(np.uint8)


def _as_on_a_gpu(array):
    """A copy that is aligned if the array starts its buffer, and otherwise keeps its offset."""
    data = _bytes(array)
    # MLX's CPU allocator puts a header before every buffer.
    offset = (data.ctypes.data - _bytes(mx.arange(64)).ctypes.data) % 16
    buffer = np.empty(data.size + 32, np.uint8)
    start = -buffer.ctypes.data % 16 + offset
    buffer[start : start + data.size] = data
    return buffer[start : start + data.size]


def _words(values):
    return (ctypes.c_size_t * len(values))(*values)


@cache
def _library(source):
    text, hardware = source.decode(), sources.read("cuda/hardware.cuh")
    hopper = sources.read("cuda/hopper.cuh").partition(hardware)[2]
    for own, name in ((hardware, "hardware"), (hopper, "hopper")):
        text = text.replace(own, (_HERE / f"emulated_{name}.h").read_text())
    # Unrolling changes no result, and is most of the time that compiling takes.
    text = re.sub(r"#pragma unroll.*", "", text)
    text += (_HERE / "emulated_launch.h").read_text()
    folder = platformdirs.user_cache_path("mlx-autotune-cudasim", ensure_exists=True)
    path = folder / f"{hashlib.sha256(text.encode()).hexdigest()[:32]}.so"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            code, library = Path(scratch, "kernel.cpp"), Path(scratch, "kernel.so")
            code.write_text(text)
            flags = "-std=c++17 -O1 -g0 -w -ffp-contract=off -fno-strict-aliasing -fno-exceptions"
            flags += " -fno-unroll-loops -fno-rtti -fno-sanitize=all -shared -fPIC"
            command = [sys.executable, "-m", "ziglang", "cc", *flags.split(), code, "-o", library]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode:
                raise EmulatorError(result.stderr)
            library.replace(path)
    loaded = ctypes.CDLL(str(path))
    loaded.launch.restype = ctypes.c_char_p
    return loaded
