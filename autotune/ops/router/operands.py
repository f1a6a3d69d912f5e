"""Declares the arrays of a router."""

from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx

from autotune.backends.backend import Shape
from autotune.ops.arrays import Array, Random, Signature, flatten, normal
from autotune.ops.formats import DTYPES
from autotune.ops.matmul import operands as matmul
from autotune.ops.matmul.operands import Weight
from autotune.ops.router.problem import Router


class Operands(NamedTuple):
    """`x` is the logits, (..., experts), or with a weight the rows before their norm, (..., K).

    The outputs are indices (..., top_k) and scores (..., top_k, 1). With a weight, the normed rows
    and the logits follow, and then any shared gate, (..., 1), whose weight is the second.
    """

    x: mx.array
    weights: tuple[Weight, ...] = ()
    norm: mx.array | None = None
    correction: mx.array | None = None
    scales: mx.array | None = None

    def of_choice(self, logits: mx.array) -> "Operands":
        return self._replace(x=logits, weights=(), norm=None)

    @property
    def of_product(self) -> matmul.Operands:
        return matmul.Operands(self.x, self.weights, norm=self.norm)

    @property
    def arrays(self) -> list[mx.array]:
        return flatten(self)

    @property
    def tokens(self) -> int:
        return self.x.size // self.x.shape[-1]


def output_shapes(problem: Router, operands: Operands) -> list[Shape]:
    leading = operands.x.shape[:-1]
    chosen = [(*leading, problem.top_k), (*leading, problem.top_k, 1)]
    return chosen + [(*leading, width) for width in _row_widths(problem)]


def _row_widths(problem: Router) -> tuple[int, ...]:
    return (problem.k, *problem.product.widths) if problem.k else ()


def output_dtypes(problem: Router) -> tuple[mx.Dtype, ...]:
    return (
        mx.uint32,
        DTYPES[problem.score_dtype],
        *[DTYPES[problem.dtype]] * len(_row_widths(problem)),
    )


def _probabilities(random: Random) -> mx.array:
    return mx.softmax(mx.random.normal(random.shape, key=random.key), -1).astype(random.dtype)


def _declare(problem: Router) -> Operands:
    """Declare the arrays, drawn so that the logits have about unit variance."""
    correction = Array((problem.experts,), "float32", normal(0.1)) if problem.corrected else None
    scales = Array((problem.experts,), problem.dtype, normal(0.25, 1.0)) if problem.scaled else None
    if problem.k:
        x, weights, _, _, norm = matmul.declare(problem.normed_product)
        return Operands(replace(x, shape=("*tokens", problem.k)), weights, norm, correction, scales)
    # Gates that are divided by their sum as they come are probabilities already.
    draw = (
        _probabilities if problem.gating == "plain" and problem.scoring != "softmax" else normal()
    )
    logits = Array(("*tokens", problem.experts), problem.dtype, draw)
    return Operands(logits, correction=correction, scales=scales)


SIGNATURE = Signature(_declare)
