"""Products with about twice the digits of float32, for GPUs that have no float64."""

from typing import Any

import mlx.core as mx
import numpy as np

from autotune.dispatch.matmul_routes import exact_route
from autotune.errors import AutotuneError
from autotune.ops.matmul import expression
from autotune.ops.matmul.operands import Operands, Weight

Pair = tuple[mx.array, mx.array]
# Below this a low part, 2^-24 of its high part, falls out of float32's normal range.
_SMALLEST = 2.0**-100


def extended_matmul(a: np.ndarray | Pair, b: np.ndarray | Pair) -> Pair:
    """`a @ b` as a (high, low) pair of float32 arrays, whose sum has some 14 digits.

    Each matrix is a float64 NumPy array or such a pair. The product runs on the GPU once its
    shape is tuned with `--precision extended`, and otherwise in float64 on the CPU, at once.
    """
    operands = extended_operands(a, b)
    outputs = exact_route(operands, "nn").call(None, *operands.arrays)
    high, low = outputs or expression.in_float64(operands, "nn")
    return high, low


def extended_operands(a: Any, b: Any) -> Operands:
    (x, x_low), (values, low) = _pair("a", a), _pair("b", b)
    if x.shape[1] != values.shape[0]:
        raise AutotuneError(f"cannot multiply shapes {x.shape} and {values.shape}")
    return Operands(x, (Weight(values, low=low),), x_low=x_low)


def _pair(name: str, matrix: Any) -> Pair:
    if isinstance(matrix, np.ndarray) and matrix.dtype == np.float64:
        largest = np.abs(matrix[np.isfinite(matrix)]).max(initial=0)
        if largest > np.finfo(np.float32).max or 0 < largest < _SMALLEST:
            raise AutotuneError(f"{name} is outside the range of a float32 pair; scale it first")
        matrix = expression.split_float64(matrix)
    parts = list(matrix) if isinstance(matrix, tuple | list) else []
    parts = [mx.array(p) if isinstance(p, np.ndarray) and p.dtype == "f4" else p for p in parts]
    if len(parts) != 2 or not all(isinstance(p, mx.array) and p.dtype == mx.float32 for p in parts):
        raise AutotuneError(f"{name} must be a float64 NumPy array or a (high, low) float32 pair")
    high, low = parts
    if high.ndim != 2 or high.shape != low.shape:
        raise AutotuneError(f"{name} must be a matrix, with both its parts of one shape")
    return high, low
