"""The arrays of a router: their order in a flat call, their shapes, and random instances."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx

from autotune.backends.backend import Shape
from autotune.ops.formats import DTYPES
from autotune.ops.matmul import calls
from autotune.ops.matmul import operands as matmul
from autotune.ops.matmul.operands import Weight
from autotune.ops.matmul.problem import Matmul
from autotune.ops.router.problem import Router


class Operands(NamedTuple):
    """`x` is the logits, (..., experts), or with a weight the rows before their norm, (..., K).

    The outputs are indices (..., top_k) and scores (..., top_k, 1). With a weight, the normed rows
    and the logits follow.
    """

    x: mx.array
    weights: tuple[Weight, ...] = ()
    norm: mx.array | None = None
    correction: mx.array | None = None

    @property
    def of_product(self) -> matmul.Operands:
        return matmul.Operands(self.x, self.weights, norm=self.norm)

    @property
    def arrays(self) -> list[mx.array]:
        return [*self.of_product.arrays, *([] if self.correction is None else [self.correction])]

    @property
    def tokens(self) -> int:
        return self.x.size // self.x.shape[-1]


def _normed_product(problem: Router) -> Matmul:
    return replace(problem.product, norm=problem.norm)


def unflatten(problem: Router, arrays: Sequence[mx.array]) -> Operands:
    correction = arrays[-1] if problem.corrected else None
    if not problem.k:
        return Operands(arrays[0], correction=correction)
    first = matmul.unflatten(_normed_product(problem), arrays)
    return Operands(first.x, first.weights, first.norm, correction)


def output_shapes(problem: Router, operands: Operands) -> list[Shape]:
    leading = operands.x.shape[:-1]
    chosen = [(*leading, problem.top_k), (*leading, problem.top_k, 1)]
    return [*chosen, (*leading, problem.k), (*leading, problem.experts)] if problem.k else chosen


def output_dtypes(problem: Router) -> tuple[mx.Dtype, ...]:
    return mx.uint32, DTYPES[problem.score_dtype], *[DTYPES[problem.dtype]] * (2 * bool(problem.k))


def matches(problem: Router, operands: Operands) -> bool:
    x, correction, (low, high) = operands.x, operands.correction, problem.size_range
    if x.shape[-1:] != (problem.k or problem.experts,) or x.dtype != DTYPES[problem.dtype]:
        return False
    given = None if correction is None else (tuple(correction.shape), correction.dtype)
    wanted = ((problem.experts,), mx.float32) if problem.corrected else None
    if given != wanted or not low <= operands.tokens <= high:
        return False
    product = problem.k and _normed_product(problem.at(operands.tokens))
    return calls.matches(product, operands.of_product) if product else not operands.weights


def random_operands(problem: Router, seed: int, like: Operands | None = None) -> Operands:
    """Operands whose logits have about unit variance. `like` lends its weights."""
    keys = mx.random.split(mx.random.key(seed))
    correction = mx.random.normal((problem.experts,), scale=0.1, key=keys[0])
    drawn = Operands(
        mx.random.normal((problem.tokens, problem.experts), key=keys[1]),
        correction=correction if problem.corrected else None,
    )
    if problem.k:
        first = matmul.random_operands(_normed_product(problem), seed, like and like.of_product)
        return drawn._replace(x=first.x, weights=first.weights, norm=first.norm)
    # Gates that are divided by their sum as they come are probabilities already.
    given = problem.gating == "plain" and problem.scoring != "softmax"
    x = mx.softmax(drawn.x, axis=-1) if given else drawn.x
    return drawn._replace(x=x.astype(DTYPES[problem.dtype]))
