"""Checks a candidate against float64 on a sample, and against stock on the whole output."""

import weakref
from collections.abc import Iterator, Sequence
from itertools import cycle

import mlx.core as mx
import numpy as np

from autotune.ops import accuracy
from autotune.ops.accuracy import LIMITS, Indices, Matrix
from autotune.ops.matmul import expression, reference
from autotune.ops.matmul.operands import Operands, Weight, output_shapes
from autotune.ops.matmul.problem import Matmul

EXTENDED_LIMIT = 1e-12
# TF32 keeps 10 bits of each operand.
_TF32_LIMIT = 2e-3
_ROWS, _COLUMNS = 24, 96


# A float16 sum may pass 65,504 on its way to a result that does not.
_LARGE_SUM, _LARGE_WEIGHT = 1e5, 6e4


def verify(problem: Matmul, operands: Operands, found: Sequence[mx.array]) -> float:
    """Give the relative error in norm of a candidate's outputs, or raise `WrongResult`."""
    mx.eval(found)
    accuracy.check_shapes(found, output_shapes(problem, operands.x), operands.x.dtype)
    baseline = expression.stock_call(problem)(*operands.arrays)
    rows = accuracy.spread(problem.m, _ROWS, problem.m)
    # Equal widths get equal columns, as the two halves of a gate need.
    columns = [accuracy.spread(width, _COLUMNS, width) for width in problem.widths]
    decoded = [_decoded(problem, *pair) for pair in zip(operands.weights, columns, strict=True)]
    wanted = reference.outputs(problem, operands, rows, columns, decoded)
    ours, theirs = (_sampled(problem, ys, rows, columns) for ys in (found, baseline))
    errors = []
    for index, want in enumerate(wanted):
        typical = accuracy.typical_size(want)
        stock_error = accuracy.rms(theirs[index] - want) / typical
        limit = _limit(problem, stock_error)
        errors.append(accuracy.check_values(ours[index], want, limit))
        whole = baseline[index].astype(mx.float32)
        gap = found[index].astype(mx.float32) - whole
        if problem.extended:
            gap = gap + (found[1] - baseline[1])
        accuracy.check_against_stock(gap, whole, typical, max(limit, 2 * stock_error))
    return max(errors)


def near_the_range(problem: Matmul, operands: Operands) -> Iterator[tuple[str, Operands]]:
    """Yield operands that stock multiplies within float16, but that a careless order overflows."""
    if problem.dtype != "float16" or problem.epilogue.activation:
        return
    cases = {}
    if problem.op == "addmm":
        cases["a sum past float16's range"] = _large_sum(problem, operands)
    if problem.quantization and problem.quantization.affine and not problem.norm:
        weights = tuple(_large_weight(problem.quantization.bits, w) for w in operands.weights)
        large = operands._replace(x=operands.x * 2.0**-10, weights=weights)
        cases["weights near float16's range"] = large
    if problem.norm:
        cases["rows near float16's range"] = operands._replace(x=_scaled(operands.x, _LARGE_WEIGHT))
    for name, case in cases.items():
        if all(mx.isfinite(y).all().item() for y in expression.evaluate(problem, case)):
            yield name, case


def _scaled(values: mx.array, largest: float) -> mx.array:
    wide = values.astype(mx.float32)
    return (wide * (largest / mx.abs(wide).max())).astype(values.dtype)


def _large_sum(problem: Matmul, operands: Operands) -> Operands:
    """Make every row of x the same, so that one addend can take back half of every sum."""
    axis, weight = -1 if problem.layout[0] == "t" else -2, operands.weights[0]
    if problem.batch > 1:
        weight = weight._replace(values=_first_everywhere(weight.values, 0))
        operands = operands._replace(x=_first_everywhere(operands.x, 0))
    x = _first_everywhere(operands.x, axis)
    sums = expression.product(problem, expression.oriented(x, problem.layout[0]), weight)
    factor = (_LARGE_SUM / max(mx.abs(sums).max().item(), 0.01)) ** 0.5
    addend, weight = -_scaled(sums, _LARGE_SUM / 2), weight._replace(values=weight.values * factor)
    if problem.epilogue.bias:
        return Operands(x * factor, (weight._replace(bias=addend.reshape(-1, problem.n)[0]),))
    return Operands(x * factor, (weight,), addend)


def _first_everywhere(array: mx.array, axis: int) -> mx.array:
    first = reference.pick(array, np.arange(1), axis)
    return mx.contiguous(mx.broadcast_to(first, array.shape))


def _large_weight(bits: int, weight: Weight) -> Weight:
    assert weight.scales is not None and weight.biases is not None
    scales, biases = weight.scales.astype(mx.float32), weight.biases.astype(mx.float32)
    factor = (
        _LARGE_WEIGHT / mx.abs(mx.stack([scales, biases, biases + scales * (2**bits - 1)])).max()
    )
    return weight._replace(
        scales=(scales * factor).astype(mx.float16), biases=(biases * factor).astype(mx.float16)
    )


# By the `id` of a weight's arrays. A problem's trials share its weights, and decoding is slow.
_DECODED: dict[tuple[int, ...], Matrix] = {}


def _decoded(problem: Matmul, weight: Weight, columns: Indices) -> Matrix:
    key = tuple(map(id, weight))
    if key not in _DECODED:
        _DECODED[key] = reference.weight_columns(problem, weight, columns)
        for part in weight:
            if part is not None:
                weakref.finalize(part, _DECODED.pop, key, None)
    return _DECODED[key]


def _limit(problem: Matmul, stock_error: float) -> float:
    if problem.extended:
        return EXTENDED_LIMIT
    limit = LIMITS[problem.dtype]
    # Only rounding its operands to TF32 puts stock this far out in float32.
    stock_uses_tf32 = problem.dtype == "float32" and stock_error > 5 * limit
    return min(2 * stock_error, _TF32_LIMIT) if stock_uses_tf32 else limit


def _sampled(
    problem: Matmul, outputs: Sequence[mx.array], rows: Indices, columns: Sequence[Indices]
) -> list[Matrix]:
    parts = [
        accuracy.to_float64(reference.pick(reference.pick(y, rows, -2), chosen, -1))
        for y, chosen in zip(outputs, cycle(columns))
    ]
    return [parts[0] + parts[1]] if problem.extended else parts
