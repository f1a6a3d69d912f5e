"""MLX arrays as the memory that a kernel would be given."""

import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import mlx.core as mx
import numpy as np

from tests.metalsim.errors import SimulatorError

# The widest alignment that MLX's CPU allocator lets us recover, and that a Metal load needs.
ALIGNMENT = 16
_WORDS = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}


@dataclass(frozen=True)
class Buffer:
    """One argument. `misalignment` is how far past an aligned address its first element lies."""

    name: str
    data: np.ndarray
    misalignment: int = 0
    output: bool = False
    initialised: bool = True

    @property
    def extent(self) -> tuple[int, int]:
        """The bytes that it spans, counted from its first element."""
        if self.data.size == 0:
            return 0, 0
        reaches = [(n - 1) * s for n, s in zip(self.data.shape, self.data.strides, strict=True)]
        below, above = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return below, above + self.data.itemsize


def of_input(
    name: str, array: mx.array, extras: tuple[bool, bool, bool], row_contiguous: bool
) -> list[Buffer]:
    """The input's buffer, followed by those of its shape, strides and rank that were asked for."""
    data = _words(array)
    if row_contiguous and not data.flags.c_contiguous:
        first = Buffer(name, np.ascontiguousarray(data))
    else:
        first = Buffer(name, data, (data.ctypes.data - _allocator_skew()) % ALIGNMENT)
    strides = [stride // data.itemsize for stride in first.data.strides]
    described = (
        Buffer(f"{name}_shape", np.array(data.shape, np.int32)),
        Buffer(f"{name}_strides", np.array(strides, np.int64)),
        Buffer(f"{name}_ndim", np.array(data.ndim, np.int32)),
    )
    asked = [extra for extra, wanted in zip(described, extras, strict=True) if wanted]
    return [first, *asked] if array.ndim else [first]


@dataclass(frozen=True)
class Output:
    """An output, in memory that is shared with the process that runs the kernel."""

    buffer: Buffer
    dtype: mx.Dtype

    @classmethod
    def of(cls, name: str, shape: Sequence[int], dtype: mx.Dtype, init_value: float | None) -> Self:
        count = math.prod(shape)
        memory = mmap.mmap(-1, max(count * dtype.size, 1))
        data = np.frombuffer(memory, f"u{dtype.size}", count).reshape(shape)
        # NaN is how a caller asks for unwritten elements to show, so it counts as no value.
        initialised = init_value is not None and not math.isnan(init_value)
        if initialised:
            data[...] = _words(mx.array(float(init_value)).astype(dtype))
        return cls(Buffer(name, data, output=True, initialised=initialised), dtype)

    def array(self) -> mx.array:
        data = self.buffer.data
        if mx.issubdtype(self.dtype, mx.floating):
            # Undefined values start as the NaN with every bit set, and arithmetic hands it on.
            undefined = np.flatnonzero(data == np.iinfo(data.dtype).max)
            if undefined.size:
                raise SimulatorError(
                    "uninitialised",
                    f"element {undefined[0]} of {self.buffer.name} comes from a variable that "
                    "was never set, or from a shuffle with an inactive lane",
                )
        result = mx.array(data).view(self.dtype)
        mx.eval(result)
        return result


def _words(array: mx.array) -> np.ndarray:
    """The array's own memory as unsigned integers, with its strides."""
    return np.asarray(array.view(_WORDS[array.dtype.size]))


@cache
def _allocator_skew() -> int:
    """Metal's buffers are aligned, whereas MLX's on the CPU start after a header."""
    return _words(mx.arange(ALIGNMENT)).ctypes.data % ALIGNMENT
