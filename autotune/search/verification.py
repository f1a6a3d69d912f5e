"""Checks a candidate against float64 on a sample, and against stock on the whole output."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

import mlx.core as mx
import numpy as np

from autotune.operands import Operands, output_shapes, unflatten
from autotune.problem import Problem
from autotune.runtime import guard
from autotune.search import reference
from autotune.search.reference import Indices, Matrix
from autotune.search.stage import Stage

LIMITS = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}
EXTENDED_LIMIT = 1e-12
# TF32 keeps 10 bits of each operand.
_TF32_LIMIT = 2e-3
# One element may be this many limits off, relative to its own size plus the typical size.
_ELEMENT_FACTOR = 8
# However loose stock is, an element that is half a standard deviation off never passes.
_WIDEST_ELEMENT = 0.1
_ROWS, _COLUMNS, _RUNS = 24, 96, 6


class WrongResult(ArithmeticError):
    """A candidate's output is not the product."""


@dataclass(frozen=True)
class Sample:
    """The columns of each weight that are checked in float64, and those columns decoded."""

    columns: tuple[Indices, ...]
    decoded: tuple[Matrix, ...]


def sample_weights(stage: Stage) -> Sample:
    problem = stage.problem
    # Equal widths get equal columns, as the two halves of a SwiGLU need.
    columns = tuple(_spread(width, _COLUMNS, width) for width in problem.widths)
    pairs = zip(stage.operands.weights, columns, strict=True)
    return Sample(columns, tuple(reference.weight_columns(problem, w, c) for w, c in pairs))


def verify(
    problem: Problem, operands: Operands, sample: Sample, found: Sequence[mx.array]
) -> float:
    """The relative error in norm of a candidate's outputs for these operands.

    Raises:
        WrongResult: If it is over the limit, or any one element is.
    """
    mx.eval(found)
    shapes = [tuple(y.shape) for y in found]
    same_dtype = all(y.dtype == operands.x.dtype for y in found)
    if shapes != output_shapes(problem, operands.x) or not same_dtype:
        raise WrongResult(f"it returned shapes {shapes} of {found[0].dtype}")
    baseline = guard.stock_call(problem)(*operands.arrays)
    rows = _spread(problem.m, _ROWS, problem.m)
    wanted = reference.outputs(problem, operands, rows, sample.columns, sample.decoded)
    ours, theirs = (_sampled(problem, ys, rows, sample.columns) for ys in (found, baseline))
    errors = []
    for index, want in enumerate(wanted):
        # Operands are drawn so that outputs are of unit size; a few may cancel to almost nothing.
        typical = max(_rms(want), 1.0 if want.size < 16 else 1e-3)
        stock_error = _rms(theirs[index] - want) / typical
        limit = _limit(problem, stock_error)
        errors.append(_rms(ours[index] - want) / typical)
        if not errors[-1] <= limit:
            raise WrongResult(f"its relative error is {errors[-1]:.2g}, over {limit:.2g}")
        if np.any(abs(ours[index] - want) > _ELEMENT_FACTOR * limit * (typical + abs(want))):
            raise WrongResult("an element is further from float64 than rounding explains")
        slack = min(_ELEMENT_FACTOR * max(limit, 2 * stock_error), _WIDEST_ELEMENT)
        _compare_whole(problem, found[index:], baseline[index:], slack, typical)
    return max(errors)


def misaligned(problem: Problem, operands: Operands) -> Operands:
    """The same values, in dense views that start one element into their buffers."""
    buffers = [mx.pad(array.reshape(-1), (1, 0)) for array in operands.arrays]
    mx.eval(buffers)
    views = zip(buffers, operands.arrays, strict=True)
    return unflatten(problem, [buffer[1:].reshape(array.shape) for buffer, array in views])


def _limit(problem: Problem, stock_error: float) -> float:
    if problem.extended:
        return EXTENDED_LIMIT
    limit = LIMITS[problem.dtype]
    # Only rounding its operands to TF32 puts stock this far out in float32.
    stock_uses_tf32 = problem.dtype == "float32" and stock_error > 5 * limit
    return min(2 * stock_error, _TF32_LIMIT) if stock_uses_tf32 else limit


def _compare_whole(
    problem: Problem,
    found: Sequence[mx.array],
    baseline: Sequence[mx.array],
    slack: float,
    typical: float,
) -> None:
    """Bound every element of the first output by stock's, on the device. NaN fails."""
    theirs = baseline[0].astype(mx.float32)
    gap = found[0].astype(mx.float32) - theirs
    if problem.extended:
        gap = gap + (found[1] - baseline[1])
    if not mx.all(mx.abs(gap) <= slack * (typical + mx.abs(theirs))).item():
        raise WrongResult("an element is further from stock's than rounding explains")


def _sampled(
    problem: Problem, outputs: Sequence[mx.array], rows: Indices, columns: Sequence[Indices]
) -> list[Matrix]:
    parts = [
        reference.to_float64(reference.pick(reference.pick(y, rows, -2), chosen, -1))
        for y, chosen in zip(outputs, cycle(columns))
    ]
    return [parts[0] + parts[1]] if problem.extended else parts


def _spread(size: int, count: int, seed: int) -> Indices:
    """At most `count` indices below `size`, in a few runs. Two of them lie at the edges."""
    if size <= count:
        return np.arange(size)
    length = count // _RUNS
    starts = [0, size - length, *np.random.default_rng(seed).integers(0, size - length, _RUNS - 2)]
    return np.unique(np.add.outer(starts, np.arange(length)))


def _rms(values: Matrix) -> float:
    return float(np.sqrt(np.mean(values**2)))
