"""Compares a plan's outputs with float64, for the tests of every back end."""

import mlx.core as mx
import numpy as np

from autotune.ops.formats import DTYPES
from autotune.ops.matmul import reference
from autotune.ops.matmul.operands import output_shapes, unflatten

LIMITS = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}


def assert_matches_float64(problem, operands, outputs):
    assert [tuple(y.shape) for y in outputs] == output_shapes(problem, operands.x)
    assert {y.dtype for y in outputs} == {DTYPES[problem.dtype]}
    found = [reference.to_float64(y) for y in outputs]
    limit = LIMITS[problem.dtype]
    if problem.extended:
        found, limit = [found[0] + found[1]], 1e-12
    for got, want in zip(found, reference.outputs(problem, operands), strict=True):
        # Random operands give outputs of unit size; a few of them may cancel to almost nothing.
        typical = max(np.sqrt(np.mean(want**2)), 1.0 if want.size < 16 else 0.0)
        assert np.sqrt(np.mean((got - want) ** 2)) <= limit * typical
        assert np.all(np.abs(got - want) <= 8 * limit * (typical + np.abs(want)))


def offset_view(array, offset=1):
    """The same values in a dense view that starts `offset` elements into its buffer."""
    buffer = mx.concatenate([mx.zeros(offset, array.dtype), array.reshape(-1)])
    mx.eval(buffer)
    return buffer[offset:].reshape(array.shape)


def offset_operands(problem, operands):
    return unflatten(problem, [offset_view(array) for array in operands.arrays])
