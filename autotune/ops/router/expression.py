"""Writes a router in stock MLX operations, as mlx-lm does."""

from collections.abc import Sequence
from functools import partial

import mlx.core as mx

from autotune.ops.matmul import expression as matmul
from autotune.ops.matmul.operands import Operands
from autotune.ops.norm import stock_norm
from autotune.ops.operation import Call
from autotune.ops.router.operands import SIGNATURE
from autotune.ops.router.problem import Router


def stock_call(problem: Router) -> Call:
    if not problem.k:
        return partial(_choose, problem)
    products = problem.product.parts or [problem.product]
    return assemble(problem, [*map(matmul.stock_call, products), stock_call(problem.choice)])


def assemble(problem: Router, calls: Sequence[Call]) -> Call:
    """Build a fused problem's call from one call for each of its `parts`."""
    *products, choose = calls
    multiply = matmul.assemble(problem.product, products) if problem.product.parts else products[0]

    def call(*arrays: mx.array) -> list[mx.array]:
        operands = SIGNATURE.unflatten(problem, arrays)
        normed = stock_norm(problem, operands.x, operands.norm)
        sums = multiply(*Operands(normed, operands.weights).arrays)
        return [*choose(*operands.of_choice(sums[0]).arrays), normed, *sums]

    return call


def without_groups(corrected: mx.array, groups: int, dropped: int) -> mx.array:
    """Put zeros in place of the groups whose two largest add up to the least."""
    grouped = mx.unflatten(corrected, -1, (groups, -1))
    totals = mx.topk(grouped, 2, axis=-1).sum(axis=-1, keepdims=True)
    lowest = mx.argpartition(totals, kth=dropped - 1, axis=-2)[..., :dropped, :]
    return mx.flatten(mx.put_along_axis(grouped, lowest, mx.array(0.0), axis=-2), -2, -1)


def _choose(problem: Router, *arrays: mx.array) -> list[mx.array]:
    logits, _, _, correction, scales = SIGNATURE.unflatten(problem, arrays)
    k = problem.top_k
    gates = ranked = logits
    if problem.gating == "softmax":
        gates = ranked = mx.softmax(logits, axis=-1, precise=True)
    elif problem.corrected:
        gates = mx.sigmoid(logits.astype(mx.float32))
        ranked = gates + correction
    if problem.dropped:
        ranked = without_groups(ranked, problem.groups, problem.dropped)
    if problem.largest_first:
        indices = mx.argpartition(-ranked, kth=k - 1, axis=-1)[..., :k]
    else:
        indices = mx.argpartition(ranked, kth=-k, axis=-1)[..., -k:]
    scores = mx.take_along_axis(gates, indices, axis=-1)
    if problem.scoring == "normalized":
        total = scores.sum(axis=-1, keepdims=True)
        scores = scores / (total + problem.guard if problem.guard else total)
    elif problem.scoring == "softmax":
        scores = mx.softmax(scores, axis=-1, precise=True)
    if problem.factor != 1:
        scores = scores * problem.factor
    if scales is not None:
        scores = scores * scales[indices]
    # The indices are a strided view, which each expert product would copy.
    return [mx.contiguous(indices), scores[..., None]]
