"""The float64 reference of an expert product, in NumPy."""

from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from autotune.ops.accuracy import Indices, Matrix, to_float64
from autotune.ops.experts.expression import CLAMP_LIMIT, CLAMP_SLOPE
from autotune.ops.experts.operands import Operands
from autotune.ops.experts.problem import CLAMPED, ExpertProduct
from autotune.ops.matmul import reference as matmul
from autotune.ops.matmul.operands import Weight
from autotune.ops.matmul.problem import GATES
from autotune.ops.matmul.reference import pick


def chosen_experts(problem: ExpertProduct, indices: mx.array) -> Indices:
    """The indices as the kernels read them: one out of range means the last expert."""
    # NumPy is given a copy: on CUDA, an array that it has read stays in unified memory.
    unsigned = np.array(indices + 0).astype(np.uint32).reshape(-1)
    return np.minimum(unsigned, problem.experts - 1).astype(np.int64)


def outputs(problem: ExpertProduct, operands: Operands, rows: Indices, columns: Indices) -> Matrix:
    """These rows and columns of the output, as a matrix. Both must ascend."""
    top_k = problem.combine or 1
    choices = np.add.outer(rows * top_k, np.arange(top_k)).reshape(-1)
    sources, source_of = np.unique(choices // operands.fanout, return_inverse=True)
    x = to_float64(pick(operands.x.reshape(-1, problem.k), sources, 0))[source_of]
    experts = chosen_experts(problem, operands.indices)[choices]
    sums = [_sums(problem, x, weight, experts, columns) for weight in operands.weights]
    y = _gate(problem.activation, *sums) if problem.activation else sums[0]
    if operands.scores is not None:
        scores = to_float64(pick(operands.scores.reshape(-1, 1), choices, 0))
        y = (y * scores).reshape(len(rows), top_k, -1).sum(axis=1)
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
    """Each used expert's weight as (K, columns), and its bias."""
    one = replace(problem, activation=None).product(1)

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


def _gate(name: str, gate: Matrix, up: Matrix) -> Matrix:
    if name != CLAMPED:
        return matmul.ACTIVATIONS[GATES[name]](gate) * up
    gate, up = np.minimum(gate, CLAMP_LIMIT), np.clip(up, -CLAMP_LIMIT, CLAMP_LIMIT)
    return gate * (1 + np.tanh(CLAMP_SLOPE * gate / 2)) / 2 * (up + 1)
