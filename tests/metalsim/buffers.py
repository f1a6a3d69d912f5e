"""MLX arrays as the memory that a kernel would be given."""

import ctypes
import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tests.metalsim.errors import SimulatorError

# The widest alignment that a Metal load needs.
ALIGNMENT = 16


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


@dataclass(frozen=True)
class Array:
    """An MLX array in the middle of an evaluation, as primitive.cpp describes it.

    Attributes:
        offset: Bytes from the start of its buffer, which Metal would align.
        strides: In elements.
    """

    dtype: str
    item_size: int
    address: int
    offset: int
    dense: bool
    shape: list[int]
    strides: list[int]

    @property
    def words(self) -> np.ndarray:
        """The array's own memory as unsigned integers, with its strides."""
        if not self.address:
            return np.zeros(self.shape, f"u{self.item_size}")
        first = (ctypes.c_char * self.item_size).from_address(self.address)
        strides = [stride * self.item_size for stride in self.strides]
        return as_strided(np.frombuffer(first, f"u{self.item_size}"), self.shape, strides)


def of_input(names: Sequence[str], array: Array, copies_views: bool) -> list[Buffer]:
    """Bind an input to the first name, and its shape, strides and rank to any that ask for them."""
    name = names[0]
    if copies_views and not array.dense:
        first = Buffer(name, np.ascontiguousarray(array.words))
    else:
        first = Buffer(name, array.words, array.offset % ALIGNMENT)
    strides = [stride // array.item_size for stride in first.data.strides]
    described = (
        Buffer(f"{name}_shape", np.array(array.shape, np.int32)),
        Buffer(f"{name}_strides", np.array(strides, np.int64)),
        Buffer(f"{name}_ndim", np.array(len(array.shape), np.int32)),
    )
    return [first, *(extra for extra in described if extra.name in names[1:4])]


def of_output(name: str, array: Array, fill: float | None) -> Buffer:
    """Make an output in memory that is shared with the process that runs the kernel."""
    count = math.prod(array.shape)
    memory = mmap.mmap(-1, max(count * array.item_size, 1))
    data = np.frombuffer(memory, f"u{array.item_size}", count).reshape(array.shape)
    if fill is not None and array.dtype == "bfloat16":
        bits = int(np.float32(fill).view(np.uint32))
        data[...] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    elif fill is not None:
        data.view(array.dtype)[...] = fill
    return Buffer(name, data, output=True, initialised=fill is not None)


def deliver(buffer: Buffer, array: Array) -> None:
    """Copy what a kernel wrote into its output array."""
    if "float" in array.dtype:
        # Undefined values start as the NaN with every bit set, and arithmetic hands it on.
        undefined = np.flatnonzero(buffer.data == np.iinfo(buffer.data.dtype).max)
        if undefined.size:
            raise SimulatorError(
                "uninitialised",
                f"element {undefined[0]} of {buffer.name} comes from a variable that "
                "was never set, or from a shuffle with an inactive lane",
            )
    array.words[...] = buffer.data
