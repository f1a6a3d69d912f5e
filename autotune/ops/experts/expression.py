"""Writes an expert product in stock MLX operations, as mlx-lm does."""

from collections.abc import Sequence
from functools import partial

import mlx.core as mx

from autotune import stock
from autotune.ops.experts.operands import Operands, unflatten
from autotune.ops.experts.problem import CLAMPED, ExpertProduct
from autotune.ops.matmul.expression import ACTIVATIONS
from autotune.ops.matmul.problem import GLU_GATES
from autotune.ops.operation import Call

CLAMP_LIMIT, CLAMP_SLOPE = 7.0, 1.702


def stock_call(problem: ExpertProduct) -> Call:
    if problem.parts:
        return assemble(problem, [stock_call(part) for part in problem.parts])
    if packing := problem.quantization:
        settings = {"transpose": problem.transpose, "sorted_indices": problem.sorted}
        gather = partial(stock.gather_qmm, **settings, **packing.keywords)
        return lambda *arrays: [gather(*arrays[:-1], rhs_indices=arrays[-1])]
    return lambda x, w, indices: [
        stock.gather_mm(x, w.swapaxes(-1, -2), rhs_indices=indices, sorted_indices=problem.sorted)
    ]


def assemble(problem: ExpertProduct, calls: Sequence[Call]) -> Call:
    """Build a fused problem's call from one call for each of its `parts`."""

    def call(*arrays: mx.array) -> list[mx.array]:
        x, weights, indices, scores, residual = unflatten(problem, arrays)
        sums = []
        for part, weight in zip(calls, weights, strict=True):
            [y] = part(*Operands(x, (weight._replace(bias=None),), indices).arrays)
            sums.append(y if weight.bias is None else y + mx.expand_dims(weight.bias[indices], -2))
        y = _gate(problem.activation, *sums) if problem.activation else sums[0]
        if scores is not None:
            y = (y.squeeze(-2) * scores).sum(axis=-2).astype(y.dtype)
        return [y if residual is None else y + residual]

    return call


def _gate(name: str, gate: mx.array, up: mx.array) -> mx.array:
    return clamped_gate(gate, up) if name == CLAMPED else ACTIVATIONS[GLU_GATES[name]](gate) * up


def clamped_gate(gate: mx.array, up: mx.array) -> mx.array:
    gate, up = mx.minimum(gate, CLAMP_LIMIT), mx.clip(up, -CLAMP_LIMIT, CLAMP_LIMIT)
    return gate * mx.sigmoid(CLAMP_SLOPE * gate) * (up + 1)
