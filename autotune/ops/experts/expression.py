"""Writes an expert product in stock MLX operations, as mlx-lm does."""

from collections.abc import Sequence
from functools import partial

import mlx.core as mx

from autotune import stock
from autotune.ops.experts.operands import Operands, of_shared, unflatten
from autotune.ops.experts.problem import CLAMPED, ExpertProduct
from autotune.ops.matmul import expression as matmul
from autotune.ops.matmul.problem import GLU_GATES, Matmul
from autotune.ops.operation import Call

CLAMP_LIMIT, CLAMP_SLOPE = 7.0, 1.702


def stock_call(problem: ExpertProduct) -> Call:
    if parts := problem.parts:
        calls = (
            matmul.stock_call(p) if isinstance(p, Matmul) else stock_call(problem.bare)
            for p in parts
        )
        return assemble(problem, list(calls))
    if packing := problem.quantization:
        settings = {"transpose": problem.transpose, "sorted_indices": problem.sorted}
        gather = partial(stock.gather_qmm, **settings, **packing.keywords)
        return lambda *arrays: [gather(*arrays[:-1], rhs_indices=arrays[-1])]
    return lambda x, w, indices: [
        stock.gather_mm(x, w.swapaxes(-1, -2), rhs_indices=indices, sorted_indices=problem.sorted)
    ]


def assemble(problem: ExpertProduct, calls: Sequence[Call]) -> Call:
    """Build a fused problem's call from one call for each of its `parts`."""

    routed, dense = calls[: problem.stacks], calls[problem.stacks :]
    if problem.fanout:
        dense = [matmul.assemble(problem.shared_product, dense)]

    def call(*arrays: mx.array) -> list[mx.array]:
        operands = unflatten(problem, arrays)
        x, weights, indices, scores, residual, _, gate = operands
        sums = []
        for part, weight in zip(routed, weights, strict=False):
            [y] = part(*Operands(x, (weight._replace(bias=None),), indices).arrays)
            sums.append(y if weight.bias is None else y + mx.expand_dims(weight.bias[indices], -2))
        y = _activate(problem.activation, *sums) if problem.activation else sums[0]
        shared = [part(*of_shared(problem, operands).arrays)[0] for part in dense]
        if scores is None:
            return [y, *shared]
        y = (y.squeeze(-2) * scores).sum(axis=-2).astype(y.dtype)
        if shared:
            y = y + (shared[0] if gate is None else mx.sigmoid(gate) * shared[0])
        return [y if residual is None else y + residual]

    return call


def _activate(name: str, first: mx.array, *up: mx.array) -> mx.array:
    if name == CLAMPED:
        return clamped_gate(first, *up)
    y = matmul.ACTIVATIONS[GLU_GATES.get(name, name)](first)
    return y * up[0] if up else y


def clamped_gate(gate: mx.array, up: mx.array) -> mx.array:
    gate, up = mx.minimum(gate, CLAMP_LIMIT), mx.clip(up, -CLAMP_LIMIT, CLAMP_LIMIT)
    return gate * mx.sigmoid(CLAMP_SLOPE * gate) * (up + 1)
