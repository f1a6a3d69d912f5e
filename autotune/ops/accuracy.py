"""Checks that an output is near enough to float64, for every operation."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from autotune.backends.backend import Shape

Matrix = NDArray[np.float64]
Indices = NDArray[np.int64]

# The relative error in norm that each dtype is allowed.
LIMITS = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}
# One element may be this many limits off, relative to its own size plus the typical size.
ELEMENT_FACTOR = 8
# However loose stock is, an element that is half a standard deviation off never passes.
_WIDEST_ELEMENT = 0.1
_RUNS = 6


class WrongResult(ArithmeticError):
    """A candidate's output is not what the problem asks for."""


def to_float64(array: mx.array) -> Matrix:
    return np.array(array.astype(mx.float32)).astype(np.float64)


def to_numpy(array: mx.array) -> NDArray[Any]:
    """Give NumPy a copy. On CUDA, an array that NumPy has read stays in unified memory."""
    return np.array(array + 0)


def rms_norm(x: Matrix, weight: mx.array, epsilon: float) -> Matrix:
    normed: Matrix = x / np.sqrt(np.mean(x**2, -1, keepdims=True) + epsilon) * to_float64(weight)
    return normed


def rms(values: Matrix) -> float:
    return float(np.sqrt(np.mean(values**2)))


def typical_size(wanted: Matrix) -> float:
    """Give the size that errors are relative to. Of few outputs, all may cancel by chance."""
    return max(rms(wanted), 1.0 if wanted.size < 16 else 1e-3)


def check_shapes(found: Sequence[mx.array], shapes: Sequence[Shape], *dtypes: mx.Dtype) -> None:
    """Raise unless the outputs have these shapes, and one dtype for all or one for each."""
    given = [(tuple(y.shape), y.dtype) for y in found]
    if given != list(zip(shapes, cycle(dtypes))):
        raise WrongResult(f"it returned shapes and dtypes {given}")


def check_values(found: Matrix, wanted: Matrix, limit: float) -> float:
    """Give the relative error in norm. Raises if it is over the limit, or any one element is."""
    typical = typical_size(wanted)
    error = rms(found - wanted) / typical
    if not error <= limit:
        raise WrongResult(f"its relative error is {error:.2g}, over {limit:.2g}")
    if np.any(abs(found - wanted) > ELEMENT_FACTOR * limit * (typical + abs(wanted))):
        raise WrongResult("an element is further from float64 than rounding explains")
    return error


def check_against_stock(gap: mx.array, stock: mx.array, typical: float, limit: float) -> None:
    """Bound every element's gap from stock's, on the device. NaN fails."""
    slack = min(ELEMENT_FACTOR * limit, _WIDEST_ELEMENT)
    if not mx.all(mx.abs(gap) <= slack * (typical + mx.abs(stock))).item():
        raise WrongResult("an element is further from stock's than rounding explains")


def spread(size: int, count: int, seed: int) -> Indices:
    """Pick at most `count` indices below `size`, in a few runs. Two of them lie at the edges."""
    if size <= count:
        return np.arange(size)
    length = count // _RUNS
    starts = [0, size - length, *np.random.default_rng(seed).integers(0, size - length, _RUNS - 2)]
    return np.unique(np.add.outer(starts, np.arange(length)))


def misaligned(arrays: Sequence[mx.array]) -> list[mx.array]:
    """Copy the arrays into dense views that start one element into their buffers."""
    buffers = [mx.pad(array.reshape(-1), (1, 0)) for array in arrays]
    mx.eval(buffers)
    return [buffer[1:].reshape(array.shape) for buffer, array in zip(buffers, arrays, strict=True)]
