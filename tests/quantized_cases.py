"""Every packed format, and operands that hold its awkward values."""

import mlx.core as mx
import numpy as np

from autotune.ops.formats import DTYPES, Quantization
from autotune.ops.matmul.operands import random_operands

FORMATS = [
    *(Quantization(bits, group) for bits in (2, 3, 4, 5, 6, 8) for group in (32, 64, 128)),
    *(Quantization.of(None, None, mode) for mode in ("mxfp4", "nvfp4", "mxfp8")),
]


def extreme_operands(problem, seed):
    """Random operands whose weights use every code, the extremes most, and scales of both signs.

    The codes are packed here, with no help from mx.quantize.
    """
    operands = random_operands(problem, seed)
    rng = np.random.default_rng(seed)
    weights = tuple(_extreme_weight(problem, weight, rng) for weight in operands.weights)
    return operands._replace(weights=weights)


def _extreme_weight(problem, weight, rng):
    packing, groups = problem.quantization, tuple(weight.scales.shape)
    shape, top = (*groups[:-1], groups[-1] * packing.group_size), 2**packing.bits - 1
    codes = rng.integers(0, top + 1, shape)
    extremes = [0, top] if packing.affine else [0, 1, top // 2, top // 2 + 1, top]
    codes = np.where(rng.random(shape) < 0.3, rng.choice(extremes, shape), codes)
    if packing.mode == "mxfp8":
        codes -= (codes & 127) == 127  # The top code of each sign is NaN.
    bits = (codes[..., None] >> np.arange(packing.bits) & 1).astype(np.uint8)
    stream = np.packbits(bits.reshape(*shape[:-1], -1), axis=-1, bitorder="little")
    values = mx.array(stream.view(np.uint32))
    if packing.affine:
        scales = rng.choice([-1, 1], groups) * rng.uniform(1, 4, groups) / top / problem.k**0.5
        biases = -scales * top * rng.uniform(0.3, 0.7, groups)
        scales, biases = (mx.array(a).astype(DTYPES[problem.dtype]) for a in (scales, biases))
        return weight._replace(values=values, scales=scales, biases=biases)
    if packing.mode == "nvfp4":
        scales = rng.integers(0, 24, groups) + 128 * rng.integers(0, 2, groups)
    else:
        scales = rng.integers(-2, 1, groups) + (121 if packing.bits == 4 else 116)
    return weight._replace(values=values, scales=mx.array(scales.astype(np.uint8)))
