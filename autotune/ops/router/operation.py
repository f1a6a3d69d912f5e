"""Gathers the router operation, and checks that a candidate picks exactly stock's experts."""

from collections.abc import Iterator, Sequence

import mlx.core as mx
import numpy as np

from autotune.ops import accuracy
from autotune.ops.accuracy import Indices, Matrix, WrongResult, to_float64
from autotune.ops.formats import DTYPES, Quantization
from autotune.ops.matmul import reference
from autotune.ops.matmul.operands import Weight
from autotune.ops.norm import float64_norm
from autotune.ops.operation import Operation
from autotune.ops.problem import cdiv
from autotune.ops.router import expression
from autotune.ops.router.operands import SIGNATURE, Operands, output_dtypes, output_shapes
from autotune.ops.router.problem import Router

_Q8 = Quantization(8, 64)
_EXAMPLES = (
    Router(3, 128, 8, scoring="normalized", gating="softmax"),
    Router(3, 75, 8, scoring="normalized", gating="softmax", k=576, quantization=_Q8, norm=1e-6),
    Router(1, 32, 4, "float16", "softmax", k=352, bias=True, norm=0.25),
    Router(2, 72, 6, "bfloat16", "normalized", True, "sigmoid", 8, 5, guard=1e-20, factor=2.5),
    Router(1, 300, 4, "float16", "softmax", largest_first=True),
    Router(1, 5, 5, "float32"),
    Router(2, 8, 2, scoring="softmax", k=96, norm=1e-6, unit_offset=True),
    Router(2, 21, 3, scoring="softmax", scaled=True),
    Router(2, 32, 3, k=128, quantization=_Q8, norm=1e-6, scaled=True, shared_gate=True),
)


def verify(problem: Router, operands: Operands, found: Sequence[mx.array]) -> float:
    """Give the worst relative error in norm, or raise `WrongResult`. No index may differ."""
    accuracy.check_shapes(found, output_shapes(problem, operands), *output_dtypes(problem))
    if not problem.norm:
        return _check_choice(problem, operands, *found)
    normed, *products = found[2:]
    rows = float64_norm(problem, to_float64(operands.x), operands.norm)
    limit = accuracy.LIMITS[problem.dtype]
    sums = reference.outputs(problem.product, operands.of_product._replace(x=normed))
    return max(
        accuracy.check_values(to_float64(normed), rows, limit),
        *(
            accuracy.check_values(to_float64(y), s, limit)
            for y, s in zip(products, sums, strict=True)
        ),
        _check_choice(problem.choice, operands.of_choice(products[0]), *found[:2]),
    )


def hard_cases(problem: Router, operands: Operands) -> Iterator[tuple[str, Operands]]:
    """Yield ties, which random logits seldom have where it matters."""
    x, correction = operands.x, operands.correction
    level = operands._replace(correction=None if correction is None else mx.zeros_like(correction))
    if correction is not None:
        yield "corrected gates under zero", operands._replace(correction=correction - 2)
    if problem.k:
        repeats = cdiv(problem.experts, 3)
        parts = (
            None if part is None else mx.concatenate([part[:3]] * repeats)[: problem.experts]
            for part in operands.weights[0]
        )
        weights = Weight(*parts), *operands.weights[1:]
        yield "experts with equal weights", level._replace(weights=weights)
        return
    place = np.arange(x.size).reshape(x.shape)
    yield "equal gates", level._replace(x=mx.ones_like(x))
    yield "a few distinct gates", level._replace(x=mx.array(1.0 + place**2 % 7).astype(x.dtype))
    if problem.gating == "softmax":
        close = mx.array(place % 7 * 2.0**-14).astype(x.dtype)
        yield "gates that only rounding makes equal", level._replace(x=close)
    if problem.scoring != "normalized":
        signed = np.array([0.0, -0.0, -3.0, -0.0, 0.0], np.float32)[place % 5]
        yield "zeros of both signs", level._replace(x=mx.array(signed).astype(x.dtype))


def _check_choice(
    problem: Router, operands: Operands, indices: mx.array, scores: mx.array
) -> float:
    gates, ranked = _gates(problem, operands)
    chosen = _chosen(problem, ranked)
    stocks = np.array(expression.stock_call(problem)(*operands.arrays)[0])
    # Their order is that of the weighted sum. Only a simulated device has the CPU's partition for
    # its stock, and that keeps no order.
    order = np.sort if mx.default_device().type == mx.cpu else np.asarray
    if not (
        np.array_equal(indices.tolist(), chosen) and np.array_equal(order(stocks), order(chosen))
    ):
        raise WrongResult("it picks other experts than stock, or in another order")
    wanted = np.take_along_axis(gates, chosen, -1)
    if problem.scoring == "softmax":
        wanted = _softmax(wanted)
    elif problem.scoring == "normalized":
        wanted = wanted / (wanted.sum(-1, keepdims=True) + problem.guard)
    wanted = wanted * problem.factor
    if operands.scales is not None:
        wanted = wanted * to_float64(operands.scales)[chosen]
    # The limits are meant for values of unit size.
    size, limit = accuracy.rms(wanted) or 1.0, accuracy.LIMITS[problem.score_dtype]
    return accuracy.check_values(to_float64(scores)[..., 0] / size, wanted / size, limit)


def _softmax(values: Matrix) -> Matrix:
    powers: Matrix = np.exp(values - values.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _gates(problem: Router, operands: Operands) -> tuple[Matrix, Matrix]:
    """Give the gates and what ranks them, rounded where stock rounds them, which makes ties."""

    def rounded(values: Matrix) -> Matrix:
        return to_float64(mx.array(values).astype(DTYPES[problem.score_dtype]))

    logits = to_float64(operands.x)
    if not problem.corrected:
        gates = rounded(_softmax(logits)) if problem.gating == "softmax" else logits
        return gates, gates
    gates = rounded(1 / (1 + np.exp(-logits)))
    grouped = rounded(gates + to_float64(operands.correction))
    grouped = grouped.reshape(*gates.shape[:-1], problem.groups, -1)
    totals = rounded(np.sort(grouped)[..., -2:].sum(-1))
    lowest = np.argsort(totals, kind="stable")[..., : problem.dropped, None]
    np.put_along_axis(grouped, lowest, 0.0, -2)
    return gates, grouped.reshape(gates.shape)


def _chosen(problem: Router, ranked: Matrix) -> Indices:
    """Pick the experts as MLX does on a GPU, where it partitions by a stable sort."""
    if problem.largest_first:
        return np.argsort(-ranked, kind="stable")[..., : problem.top_k]
    return np.argsort(ranked, kind="stable")[..., -problem.top_k :]


OPERATION = Operation(
    Router,
    SIGNATURE,
    expression.stock_call,
    verify,
    _EXAMPLES,
    hard_cases,
    assemble=expression.assemble,
)
