"""The arrays of a router's choice, its stock form, and its exact reference."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from autotune.backends.backend import Shape
from autotune.ops import accuracy
from autotune.ops.accuracy import Indices, Matrix, WrongResult, to_float64
from autotune.ops.formats import DTYPES
from autotune.ops.operation import Call, Operation
from autotune.ops.router.problem import Router


class Operands(NamedTuple):
    """`gates` is (..., experts). It gives indices (..., top_k), then scores (..., top_k, 1)."""

    gates: mx.array

    @property
    def arrays(self) -> list[mx.array]:
        return [self.gates]


def output_shapes(problem: Router, operands: Operands) -> list[Shape]:
    leading = operands.gates.shape[:-1]
    return [(*leading, problem.top_k), (*leading, problem.top_k, 1)]


def _unflatten(problem: Router, arrays: Sequence[mx.array]) -> Operands:
    return Operands(*arrays)


def _poses(problem: Router, operands: Operands) -> bool:
    gates, (low, high) = operands.gates, problem.size_range
    fits = gates.shape[-1:] == (problem.experts,) and gates.dtype == DTYPES[problem.dtype]
    return fits and low <= gates.size // problem.experts <= high


def _stock_call(problem: Router) -> Call:
    k = problem.top_k

    def call(gates: mx.array) -> list[mx.array]:
        if problem.largest_first:
            indices = mx.argpartition(-gates, kth=k - 1, axis=-1)[..., :k]
        else:
            indices = mx.argpartition(gates, kth=-k, axis=-1)[..., -k:]
        scores = mx.take_along_axis(gates, indices, axis=-1)
        if problem.scoring == "normalized":
            scores = scores / scores.sum(axis=-1, keepdims=True)
        elif problem.scoring == "softmax":
            scores = mx.softmax(scores, axis=-1, precise=True)
        # The indices are a strided view, which each expert product would copy.
        return [mx.contiguous(indices), scores[..., None]]

    return call


def _inputs(problem: Router, seed: int, like: Operands | None) -> Operands:
    logits = mx.random.normal((problem.tokens, problem.experts), key=mx.random.key(seed))
    gates = logits if problem.scoring == "softmax" else mx.softmax(logits, axis=-1)
    return Operands(gates.astype(DTYPES[problem.dtype]))


def _ties(problem: Router, operands: Operands) -> Iterator[tuple[str, Operands]]:
    gates = operands.gates
    place = np.arange(gates.size).reshape(gates.shape)
    yield "equal gates", Operands(mx.ones_like(gates))
    yield "a few distinct gates", Operands(mx.array(1.0 + place**2 % 7).astype(gates.dtype))
    if problem.scoring != "normalized":
        signed = np.array([0.0, -0.0, -3.0, -0.0, 0.0], np.float32)[place % 5]
        yield "zeros of both signs", Operands(mx.array(signed).astype(gates.dtype))


def _chosen(problem: Router, gates: Matrix) -> Indices:
    """On a GPU, MLX partitions by a stable sort."""
    if problem.largest_first:
        return np.argsort(-gates, kind="stable")[..., : problem.top_k]
    return np.argsort(gates, kind="stable")[..., -problem.top_k :]


def _verify(problem: Router, operands: Operands, found: Sequence[mx.array]) -> float:
    shapes, gates = output_shapes(problem, operands), to_float64(operands.gates)
    accuracy.check_shapes(found[:1], shapes[:1], mx.uint32)
    accuracy.check_shapes(found[1:], shapes[1:], operands.gates.dtype)
    chosen, stocks = _chosen(problem, gates), np.array(_stock_call(problem)(operands.gates)[0])
    # A step may use stock's indices beside these scores, so that their order counts too. Only a
    # simulated device has the CPU's partition for its stock, and that keeps no order.
    order = np.sort if mx.default_device().type == mx.cpu else np.asarray
    if not (
        np.array_equal(found[0].tolist(), chosen) and np.array_equal(order(stocks), order(chosen))
    ):
        raise WrongResult("it picks other experts than stock, or in another order")
    scores = np.take_along_axis(gates, chosen, -1)
    if problem.scoring == "softmax":
        scores = np.exp(scores - scores.max(-1, keepdims=True))
    if problem.scoring != "plain":
        scores = scores / scores.sum(-1, keepdims=True)
    # The limits are meant for values of unit size.
    size, limit = accuracy.rms(scores) or 1.0, accuracy.LIMITS[problem.dtype]
    return accuracy.check_values(to_float64(found[1])[..., 0] / size, scores / size, limit)


OPERATION = Operation(
    "router",
    frozenset({"router"}),
    Router.from_record,
    _unflatten,
    _poses,
    _stock_call,
    _inputs,
    _verify,
    (
        Router(3, 128, 8, scoring="normalized"),
        Router(1, 300, 4, "float16", "softmax", largest_first=True),
        Router(1, 5, 5, "float32"),
    ),
    hard_cases=_ties,
)
