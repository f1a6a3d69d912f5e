"""Declares the arrays of the gated delta rule, and draws them as a model's layer would."""

from typing import NamedTuple

import mlx.core as mx

from autotune.ops.arrays import Array, Draw, Random, Signature, flatten, normal
from autotune.ops.gated_delta.problem import GatedDelta


class Operands(NamedTuple):
    """One call. The keys come first, since all of a token's work waits for its key.

    Attributes:
        keys, queries: (batch, tokens, key heads, key size).
        values: (batch, tokens, value heads, value size), as the output is.
        gates: What multiplies the state: (batch, tokens, value heads), and perhaps key size.
        rates: The share of its error that a token corrects: (batch, tokens, value heads).
        state: (batch, value heads, value size, key size).
        mask: (batch, tokens), false for padding.
        output_cotangent, state_cotangent: For a gradient, those of the two results.
    """

    keys: mx.array
    queries: mx.array
    values: mx.array
    gates: mx.array
    rates: mx.array
    state: mx.array
    mask: mx.array | None = None
    output_cotangent: mx.array | None = None
    state_cotangent: mx.array | None = None

    @property
    def arrays(self) -> list[mx.array]:
        return flatten(self)


def _of_length(length: float) -> Draw:
    def draw(r: Random) -> mx.array:
        rows = mx.random.normal(r.shape, key=r.key)
        return (rows * length / mx.sqrt(mx.square(rows).sum(-1, keepdims=True))).astype(r.dtype)

    return draw


def _gates(r: Random) -> mx.array:
    """Most forget over tens of tokens, and a few at once."""
    return mx.exp(-mx.exp(mx.random.normal(r.shape, loc=-4.0, scale=1.25, key=r.key)))


def _rates(r: Random) -> mx.array:
    return mx.random.uniform(shape=r.shape, key=r.key).astype(r.dtype)


def _mask(r: Random) -> mx.array:
    return mx.random.uniform(shape=r.shape, key=r.key) < 0.75


def _declare(problem: GatedDelta) -> Operands:
    dtype, each = problem.dtype, ("batch", "tokens", problem.value_heads)
    keys = "batch", "tokens", problem.key_heads, problem.key_size
    values = *each, problem.value_size
    state = "batch", problem.value_heads, problem.value_size, problem.key_size
    return Operands(
        Array(keys, dtype, _of_length(1.0)),
        Array(keys, dtype, _of_length(problem.key_size**-0.5)),
        Array(values, dtype),
        Array((*each, problem.key_size) if problem.gates == "vector" else each, "float32", _gates),
        Array(each, dtype, _rates),
        Array(state, "float32", normal(0.5)),
        Array(each[:2], "bool_", _mask) if problem.masked else None,
        Array(values, dtype) if problem.gradient else None,
        Array(state, "float32", normal(0.02)) if problem.gradient else None,
    )


SIGNATURE = Signature(_declare)
