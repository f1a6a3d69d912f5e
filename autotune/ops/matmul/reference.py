"""Computes a product's float64 reference in NumPy, from independently decoded weights."""

import math
from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from autotune.ops.accuracy import Indices, Matrix, to_float64
from autotune.ops.formats import Quantization
from autotune.ops.matmul.operands import Operands, Weight
from autotune.ops.matmul.problem import GLU_GATES, Matmul
from autotune.ops.norm import float64_norm

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
ACTIVATIONS: dict[str, Callable[[Matrix], Matrix]] = {
    "relu": lambda y: np.maximum(y, 0),
    "gelu": lambda y: y * (1 + np.vectorize(math.erf)(y / math.sqrt(2))) / 2,
    "gelu_tanh": lambda y: y * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3))) / 2,
    "silu": lambda y: y * (1 + np.tanh(y / 2)) / 2,
    "relu2": lambda y: np.maximum(y, 0) ** 2,
}


def decode(weight: Weight, packing: Quantization) -> Matrix:
    """Turn a packed matrix into numbers. Each row is one little-endian bit stream."""
    codes = _codes(np.array(weight.values), packing.bits)
    groups = codes.reshape(*codes.shape[:-1], -1, packing.group_size)
    if packing.affine:
        values = groups * to_float64(weight.scales)[..., None]
        values += to_float64(weight.biases)[..., None]
    else:
        stored = np.array(weight.scales).astype(np.int64)[..., None]
        values = (_E2M1 if packing.bits == 4 else _e4m3(np.arange(256))).take(groups)
        values *= _e4m3(stored) if packing.mode == "nvfp4" else np.exp2(stored - 127.0)
    matrix: Matrix = values.reshape(codes.shape)
    return matrix


def _codes(words: NDArray[np.uint32], bits: int) -> NDArray[np.uint8]:
    """Unpack the codes, of which every `bits` bytes hold eight."""
    stream = words.view(np.uint8).reshape(-1, bits)
    codes = np.empty((len(stream), 8), np.uint8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        codes[:, index] = stream[:, byte] >> shift
        if shift + bits > 8:
            codes[:, index] |= stream[:, byte + 1] << 8 - shift
    codes &= (1 << bits) - 1
    return codes.reshape(*words.shape[:-1], -1)


def _e4m3(codes: Indices) -> Matrix:
    exponent, mantissa = (codes >> 3) & 15, codes & 7
    size = np.where(exponent == 0, mantissa * 2.0**-9, (8 + mantissa) * np.exp2(exponent - 10.0))
    return np.where(codes & 128, -size, size)


def pick(array: mx.array, indices: Indices | None, axis: int) -> mx.array:
    """Take the chosen rows or columns, in ascending order; None chooses all.

    Runs of them are sliced out, since on CUDA a gather takes seconds to compile.
    """
    if indices is None:
        return array
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    before = (slice(None),) * (axis % array.ndim)
    return mx.concatenate([array[(*before, slice(int(r[0]), int(r[-1]) + 1))] for r in runs], axis)


def weight_columns(problem: Matmul, weight: Weight, columns: Indices | None = None) -> Matrix:
    """Give the weight as (..., K, columns)."""
    transposed, packing = problem.layout[1] == "t", problem.quantization
    if packing and not transposed:
        # The bit stream runs along N here, so whole rows are decoded.
        return decode(weight, packing)[..., slice(None) if columns is None else columns]
    axis = -2 if transposed else -1
    if packing:
        parts = (None if part is None else pick(part, columns, axis) for part in weight[:3])
        matrix = decode(Weight(*parts), packing)
    else:
        matrix = _joined(weight.values, weight.low, columns, axis)
    return np.swapaxes(matrix, -1, -2) if transposed else matrix


def _joined(high: mx.array, low: mx.array | None, indices: Indices | None, axis: int) -> Matrix:
    return np.sum(
        [to_float64(pick(part, indices, axis)) for part in (high, low) if part is not None], axis=0
    )


def outputs(
    problem: Matmul,
    operands: Operands,
    rows: Indices | None = None,
    columns: Sequence[Indices] | None = None,
    decoded: Sequence[Matrix] | None = None,
) -> list[Matrix]:
    """Compute each output in float64, whole or at the given rows and each weight's given columns.

    `decoded` may hold each weight's `weight_columns`, where they are known already.
    An extended product has one output here: what its high and low parts should add up to.
    """
    transposed = problem.layout[0] == "t"
    x = _joined(operands.x, operands.x_low, rows, -1 if transposed else -2)
    x = np.swapaxes(x, -1, -2) if transposed else x
    x = float64_norm(problem, x, operands.norm)
    chosen = [None] * len(operands.weights) if columns is None else columns
    sums = []
    for index, (weight, indices) in enumerate(zip(operands.weights, chosen, strict=True)):
        y = x @ (decoded[index] if decoded else weight_columns(problem, weight, indices))
        sums.append(y if weight.bias is None else y + to_float64(pick(weight.bias, indices, -1)))
    if gate := GLU_GATES.get(problem.epilogue.activation or ""):
        return [ACTIVATIONS[gate](sums[0]) * sums[1]]
    if problem.epilogue.activation:
        sums = [ACTIVATIONS[problem.epilogue.activation](y) for y in sums]
    if operands.residual is not None:
        sums[0] = sums[0] + to_float64(pick(pick(operands.residual, rows, -2), chosen[0], -1))
    return sums
