"""Checks the page against a float64 rotation, and then attention over the cache with that page."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from autotune.ops import accuracy
from autotune.ops.accuracy import Matrix, WrongResult, to_float64
from autotune.ops.append.operands import Operands, attending, heads_first, output_shapes
from autotune.ops.append.problem import Append
from autotune.ops.attention import verification
from autotune.ops.rope.operation import rotated
from autotune.ops.rope.problem import Rope


def verify(problem: Append, call: Operands, found: Sequence[mx.array]) -> float:
    """The greater of the two relative errors in norm.

    Raises:
        WrongResult: If one is over the limit, or any one element is.
    """
    dtype, size, batch = call.queries.dtype, problem.head_size, call.queries.shape[0]
    accuracy.check_shapes(found, output_shapes(problem, call), dtype)
    new_keys = _rotated(problem, call, call.new_keys, call.key_norm)
    new_values = to_float64(heads_first(call.new_values, problem.value_size))
    before, after = to_float64(call.page), to_float64(found[1])
    places = np.broadcast_to(to_float64(call.bounds), (batch, 5))[:, 3:].astype(int).tolist()
    keys, values, errors = mx.array(call.keys), mx.array(call.values), []
    for i, (first, kept) in enumerate(places):
        end = kept + call.rows
        copied = (
            (after[i, :, :kept], before[i, :, :kept]),
            (after[i, :, kept:end, size:], new_values[i]),
        )
        if not all(np.array_equal(*pair) for pair in copied):
            raise WrongResult("the page does not hold its old rows and the new values")
        limit = accuracy.LIMITS[problem.dtype]
        errors.append(accuracy.check_values(after[i, :, kept:end, :size], new_keys[i], limit))
        keys[i, :, first : first + end] = found[1][i, :, :end, :size]
        values[i, :, first : first + end] = found[1][i, :, :end, size:]
    queries = mx.array(_rotated(problem, call, call.queries, call.query_norm).astype(np.float32))
    plain = attending(problem, call, queries.astype(dtype), keys, values, call.bounds[..., :3])
    output = heads_first(found[0], problem.value_size)
    return max(verification.verify(problem.attention, plain, [output]), *errors)


def _rotated(problem: Append, call: Operands, rows: mx.array, norm: mx.array | None) -> Matrix:
    """In float64, with heads before tokens."""
    rows = heads_first(rows, problem.head_size)
    if call.offsets is None or call.freqs is None:
        return to_float64(rows)
    positions = to_float64(call.offsets).reshape(-1, 1) + np.arange(call.rows)
    # An angle is held in float32, here as in MLX.
    angles = (positions[..., None] / to_float64(call.freqs)).astype(np.float32).astype(np.float64)
    how = problem.dims, problem.dtype, problem.traditional, problem.norm
    turned = rotated(Rope(1, 1, 1, problem.head_size, *how), rows.swapaxes(1, 2), norm, angles)
    turned[..., : problem.dims] *= problem.gain
    return turned
