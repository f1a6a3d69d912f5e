"""Checks a candidate against float64 on a sample, and against stock on the whole output."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import mlx.core as mx
import numpy as np

from autotune.ops import accuracy
from autotune.ops.accuracy import Indices
from autotune.ops.experts import expression, reference
from autotune.ops.experts.operands import Operands, output_shape
from autotune.ops.experts.problem import CLAMPED, ExpertProduct

_CHOICES, _COLUMNS = 24, 36


def verify(problem: ExpertProduct, operands: Operands, found: Sequence[mx.array]) -> float:
    """The relative error in norm of a candidate's output for these operands.

    Raises:
        WrongResult: If it is over the limit, or any one element is.
    """
    mx.eval(found)
    accuracy.check_shapes(found, [output_shape(problem, operands)], operands.x.dtype)
    rows = accuracy.spread(problem.m, max(6, _CHOICES // (problem.combine or 1)), problem.m)
    columns = accuracy.spread(problem.n, _COLUMNS, problem.n)
    wanted = reference.outputs(problem, operands, rows, columns)
    limit = accuracy.LIMITS[problem.dtype]
    error = accuracy.check_values(reference.sample(found[0], rows, columns), wanted, limit)
    whole, typical = (
        _safe_stock(problem, operands).astype(mx.float32),
        accuracy.typical_size(wanted),
    )
    stock_error = accuracy.rms(reference.sample(whole, rows, columns) - wanted) / typical
    gap = found[0].astype(mx.float32) - whole
    accuracy.check_against_stock(gap, whole, typical, max(limit, 2 * stock_error))
    return error


def hard_cases(problem: ExpertProduct, operands: Operands) -> Iterator[tuple[str, Operands]]:
    """Routings that a random one hardly ever is, and promises that a caller may break."""
    count, last = problem.choices, problem.experts - 1
    drawn, place = reference.chosen_experts(problem, operands.indices), np.arange(count)

    def routed(indices: Indices) -> Operands:
        shaped = indices.astype(np.int32).reshape(operands.indices.shape)
        return operands._replace(indices=mx.array(shaped))

    yield "every token on one expert", routed(np.full(count, last // 2))
    yield "all but the first and last experts empty", routed(np.where(3 * place < count, 0, last))
    strays = np.where(place % 2, -1, problem.experts + place)
    yield "indices out of range", routed(np.where(4 * place >= 3 * count - 3, strays, drawn))
    if problem.sorted:
        # Each misplaced row is a tile of its own, so that a few must do for a long prompt.
        misplaced = place % max(2, count // 64) == 0
        yield "a false sorted_indices", routed(np.where(misplaced, last - drawn, drawn))
    elif not problem.combine and count > 1:
        fanout = next((k for k in range(8, 1, -1) if count % k == 0), count)
        x = mx.expand_dims(operands.x[: count // fanout], 1)
        shared = operands._replace(x=x, indices=operands.indices.reshape(-1, fanout))
        yield "choices that share a row", shared
    if problem.activation == CLAMPED:
        # Outputs of unit size never reach the limit. A bias takes them there with no more rounding.
        weights = tuple(
            w if w.bias is None else w._replace(bias=w.bias * 8) for w in operands.weights
        )
        yield "sums past the gate's limit", operands._replace(weights=weights)


def _safe_stock(problem: ExpertProduct, operands: Operands) -> mx.array:
    """Stock's output. It trusts its indices, so it is given no stray one and no false promise."""
    experts = reference.chosen_experts(problem, operands.indices)
    honest = replace(problem, sorted=problem.sorted and bool(np.all(np.diff(experts) >= 0)))
    indices = mx.array(experts.astype(np.uint32).reshape(operands.indices.shape))
    arrays = operands._replace(indices=indices).arrays
    # A simulated device's stock is the CPU's, which gathers dense weights only in float32.
    if problem.quantization is None and mx.default_device().type == mx.cpu:
        arrays = [a if a is indices else a.astype(mx.float32) for a in arrays]
    return expression.stock_call(honest)(*arrays)[0]
