"""Checks a candidate against float64 on a sample, and against stock on the whole output."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from autotune.ops import accuracy
from autotune.ops.accuracy import Indices, Matrix, to_float64, to_numpy
from autotune.ops.experts import expression
from autotune.ops.experts.expression import CLAMP_LIMIT, CLAMP_SLOPE
from autotune.ops.experts.operands import Operands, of_shared, output_shapes
from autotune.ops.experts.problem import CLAMPED, ExpertProduct
from autotune.ops.matmul import reference as matmul
from autotune.ops.matmul import verification as products
from autotune.ops.matmul.operands import Weight
from autotune.ops.matmul.problem import GLU_GATES
from autotune.ops.matmul.reference import pick

_CHOICES, _COLUMNS = 24, 36


def verify(problem: ExpertProduct, operands: Operands, found: Sequence[mx.array]) -> float:
    """Give the relative error in norm of a candidate's output, or raise `WrongResult`."""
    mx.eval(found)
    accuracy.check_shapes(found, output_shapes(problem, operands), operands.x.dtype)
    rows = accuracy.spread(
        problem.output_rows, max(6, _CHOICES // (problem.combine or 1)), problem.m
    )
    columns = accuracy.spread(problem.n, _COLUMNS, problem.n)
    wanted = reference(problem, operands, rows, columns)
    limit = accuracy.LIMITS[problem.dtype]
    error = accuracy.check_values(sample(found[0], rows, columns), wanted, limit)
    whole = _safe_stock(problem, operands).astype(mx.float32)
    typical = accuracy.typical_size(wanted)
    stock_error = accuracy.rms(sample(whole, rows, columns) - wanted) / typical
    gap = found[0].astype(mx.float32) - whole
    accuracy.check_against_stock(gap, whole, typical, max(limit, 2 * stock_error))
    if problem.fanout:
        shared = products.verify(problem.shared_product, of_shared(problem, operands), found[1:])
        return max(error, shared)
    return error


def hard_cases(problem: ExpertProduct, operands: Operands) -> Iterator[tuple[str, Operands]]:
    """Yield rare routings, and calls that break their promises."""
    count, last = problem.choices, problem.experts - 1
    drawn, place = chosen_experts(problem, operands.indices), np.arange(count)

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
    elif not (problem.combine or problem.fanout) and count > 1:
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
    """Run stock with no stray index and no false promise, since it trusts both."""
    experts = chosen_experts(problem, operands.indices)
    honest = replace(problem, sorted=problem.sorted and bool(np.all(np.diff(experts) >= 0)))
    indices = mx.array(experts.astype(np.uint32).reshape(operands.indices.shape))
    arrays = operands._replace(indices=indices).arrays
    # A simulated device's stock is the CPU's, which gathers dense weights only in float32.
    if problem.quantization is None and mx.default_device().type == mx.cpu:
        arrays = [a if a is indices else a.astype(mx.float32) for a in arrays]
    return expression.stock_call(honest)(*arrays)[0]


def chosen_experts(problem: ExpertProduct, indices: mx.array) -> Indices:
    """Read the indices as the kernels do: one out of range means the last expert."""
    unsigned = to_numpy(indices).astype(np.uint32).reshape(-1)
    return np.minimum(unsigned, problem.experts - 1).astype(np.int64)


def reference(
    problem: ExpertProduct, operands: Operands, rows: Indices, columns: Indices
) -> Matrix:
    """Compute these rows and columns of the output, as a matrix. Both must ascend."""
    top_k = problem.combine or 1
    choices = np.add.outer(rows * top_k, np.arange(top_k)).reshape(-1)
    sources, source_of = np.unique(choices // operands.fanout, return_inverse=True)
    x = to_float64(pick(operands.x.reshape(-1, problem.k), sources, 0))[source_of]
    experts = chosen_experts(problem, operands.indices)[choices]
    stacks = operands.weights[: problem.stacks]
    sums = [_sums(problem, x, stack, experts, columns) for stack in stacks]
    y = _activate(problem.activation, *sums) if problem.activation else sums[0]
    if operands.scores is not None:
        scores = to_float64(pick(operands.scores.reshape(-1, 1), choices, 0))
        y = (y * scores).reshape(len(rows), top_k, -1).sum(axis=1)
    if operands.shared_x is not None:
        dense = of_shared(problem, operands)
        dense = dense._replace(x=dense.x.reshape(problem.m, -1))
        [shared] = matmul.outputs(problem.shared_product, dense, rows, [columns])
        if operands.shared_gate is not None:
            shared = shared / (1 + np.exp(-sample(operands.shared_gate, rows, np.arange(1))))
        y = y + shared
    return y if operands.residual is None else y + sample(operands.residual, rows, columns)


def sample(array: mx.array, rows: Indices, columns: Indices) -> Matrix:
    return to_float64(pick(pick(array.reshape(-1, array.shape[-1]), rows, 0), columns, 1))


def _sums(
    problem: ExpertProduct, x: Matrix, stack: Weight, experts: Indices, columns: Indices
) -> Matrix:
    used, place = np.unique(experts, return_inverse=True)
    matrices, bias = _columns(problem, stack, used, columns)
    y = np.empty((len(x), len(columns)))
    for index, matrix in enumerate(matrices):
        y[place == index] = x[place == index] @ matrix
    return y if bias is None else y + to_float64(bias)[place]


def _columns(
    problem: ExpertProduct, stack: Weight, used: Indices, columns: Indices
) -> tuple[Matrix, mx.array | None]:
    """Give each used expert's weight as (K, columns), and its bias."""
    one = problem.bare.product(1)

    # Columns first: the chosen experts, whole, may be most of the stack.
    def narrow(part: mx.array | None, chosen: Indices, axis: int) -> Any:
        return None if part is None else pick(pick(part, chosen, axis), used, 0)

    if problem.transpose or not (packing := problem.quantization):
        weight = Weight(*(narrow(part, columns, 1) for part in stack))
        return matmul.weight_columns(one, weight), weight.bias
    size, words = packing.group_size, packing.group_size * packing.bits // 32
    groups, place = np.unique(columns // size, return_inverse=True)
    values = narrow(stack.values, np.add.outer(groups * words, np.arange(words)).reshape(-1), 2)
    weight = Weight(values, *(narrow(part, groups, 2) for part in stack[1:]))
    return matmul.weight_columns(one, weight, place * size + columns % size), None


def _activate(name: str, first: Matrix, second: Matrix | float = 1.0) -> Matrix:
    if name != CLAMPED:
        return matmul.ACTIVATIONS[GLU_GATES.get(name, name)](first) * second
    gate, up = np.minimum(first, CLAMP_LIMIT), np.clip(second, -CLAMP_LIMIT, CLAMP_LIMIT)
    return gate * (1 + np.tanh(CLAMP_SLOPE * gate / 2)) / 2 * (up + 1)
