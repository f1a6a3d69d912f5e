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
from numpy.lib.array_utils import byte_bounds

from autotune.backends import sources

_HERE = Path(__file__).parent
_FENCE = 256


class EmulatorError(RuntimeError):
    pass


def launch(launch):
    """Run a `Launch` now. This is the emulator's `Backend.launcher`."""
    inputs, results = launch.inputs, list(zip(launch.shapes, launch.dtypes, strict=True))
    views = _in_place(inputs) if launch.kernel.views else [_as_on_a_gpu(a) for a in inputs]
    sizes = [math.prod(shape) * dtype.size for shape, dtype in results]
    buffers = [np.full(size + 2 * _FENCE, 0xFF, np.uint8) for size in sizes]
    run(launch, views, [b[_FENCE:] for b in buffers])
    if any((b[:_FENCE] != 0xFF).any() or (b[-_FENCE:] != 0xFF).any() for b in buffers):
        raise EmulatorError("write out of bounds")
    return [
        mx.array(buffer[_FENCE:-_FENCE]).view(dtype).reshape(shape)
        for buffer, (shape, dtype) in zip(buffers, results, strict=True)
    ]


def run(launch, inputs, outputs, last_block_only=False):
    """Run a `Launch` in place, on NumPy arrays, with the scalars and grid that MLX would get."""
    arguments = launch.kernel.arguments(launch)
    scalars, grid, threadgroup = (arguments[name] for name in ("scalars", "grid", "threadgroup"))
    readable = [edge for array in inputs for edge in byte_bounds(array)]
    values = [*(array.ctypes.data for array in (*inputs, *outputs)), *map(_word, scalars)]
    across = grid[0] // threadgroup[0]
    shape = across, grid[1], threadgroup[0], across * grid[1] - 1 if last_block_only else 0
    if fault := _library(launch.kernel.source).launch(
        _words(values), _words([*readable, 0, 0]), *shape
    ):
        raise EmulatorError(fault.decode())


def _items(array):
    """The array's own memory, with its strides."""
    unsigned = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32}[array.itemsize]
    return np.asarray(memoryview(array if array.dtype == mx.bool_ else array.view(unsigned)))


def _moved(data):
    """A copy that is aligned if the bytes start their buffer, and otherwise keeps their offset."""
    # MLX's CPU allocator puts a header before every buffer.
    offset = (data.ctypes.data - _items(mx.arange(64)).ctypes.data) % 16
    buffer = np.empty(data.size + 32, np.uint8)
    start = -buffer.ctypes.data % 16 + offset
    buffer[start : start + data.size] = data
    return buffer[start : start + data.size]


def _as_on_a_gpu(array):
    return _moved(np.ascontiguousarray(_items(array)).reshape(-1).view(np.uint8))


def _in_place(arrays):
    """Views with the arrays' own strides. Those that overlap are moved together."""
    views = [_items(array) for array in arrays]
    spans = []
    for low, high in sorted(map(byte_bounds, views)):
        if spans and low < spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], high)
        else:
            spans.append([low, high])
    moved = {
        low: _moved(np.ctypeslib.as_array((ctypes.c_uint8 * (high - low)).from_address(low)))
        for low, high in spans
    }

    def placed(view):
        low = max(start for start in moved if start <= view.ctypes.data)
        return np.ndarray(view.shape, view.dtype, moved[low], view.ctypes.data - low, view.strides)

    return [placed(view) for view in views]


def _word(scalar):
    """MLX takes a scalar only if 32 bits hold it exactly."""
    if isinstance(scalar, float) and float(np.float32(scalar)) == scalar:
        return int(np.float32(scalar).view(np.uint32))
    if isinstance(scalar, int) and -(2**31) <= scalar < 2**31:
        return scalar
    raise EmulatorError(f"MLX would refuse the scalar {scalar!r}")


def _words(values):
    return (ctypes.c_size_t * len(values))(*values)


@cache
def _library(source):
    text, hardware = source, sources.read("cuda/hardware.cuh")
    # emulated_NAME.h stands in for NAME.cuh, which may include only hardware.cuh.
    for stand_in in sorted(_HERE.glob("emulated_*.h")):
        name = stand_in.stem.removeprefix("emulated_")
        if name != "launch":
            own = sources.read(f"cuda/{name}.cuh").partition(hardware)[2] or hardware
            text = text.replace(own, stand_in.read_text())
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
