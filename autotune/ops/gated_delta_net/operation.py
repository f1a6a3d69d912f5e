"""Declares the gated delta net's mixer, and computes its recurrence in stock MLX and in float64."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar

import mlx.core as mx
import numpy as np

from autotune import stock
from autotune.ops import mixer_formulas
from autotune.ops.accuracy import Matrix
from autotune.ops.fields import Epsilon, one_of
from autotune.ops.gated_delta import stock as rule
from autotune.ops.gated_delta import verification
from autotune.ops.gated_delta.problem import GatedDelta
from autotune.ops.mixer import Grouping, Mixer, Operands
from autotune.ops.mixer_formulas import Tokens, normed, sigmoid
from autotune.ops.operation import Call
from autotune.ops.problem import Problem, words


@dataclass(frozen=True, slots=True)
class GatedDeltaNet(Mixer):
    """A mixer around the gated delta rule. Each head's output is normed, and then gated.

    Attributes:
        key_norm: The epsilon of the RMSNorms that give keys a length of 1, and queries one of
            `key_size ** -0.5`.
        gates: Whether a token decays a head's state by one factor, or by one for each key element.
        activation: What is applied to the output gate.
    """

    operation: ClassVar[str] = "gated_delta_net"
    letters: ClassVar[str] = "qkvzba"

    projections: Grouping = "qkv+z+b+a"
    norm: Epsilon = 1e-6
    key_norm: Epsilon = 1e-6 / 128
    gates: Annotated[str, one_of("scalar", "vector")] = "scalar"
    activation: Annotated[str, one_of("silu", "sigmoid")] = "silu"

    @property
    def rule(self) -> GatedDelta:
        """The recurrence by itself."""
        sizes = self.key_heads, self.value_heads, self.key_size, self.value_size
        return GatedDelta(*sizes, self.tokens, self.batch, self.dtype, self.gates)

    @property
    def parts(self) -> tuple[Problem, ...]:
        return (self.rule,)

    @property
    def norm_width(self) -> int:
        return self.value_size

    @property
    def replaces_kernel(self) -> bool:
        """The kernel's output for padding is zero. The loop's is what the token would have had."""
        return rule.runs_kernel(self.rule)

    @property
    def decays(self) -> int:
        return self.key_size if self.gates == "vector" else 1

    @property
    def small_weights(self) -> dict[str, tuple[int, ...]]:
        heads, axis = self.value_heads, self.gates == "vector"
        return {
            "a_log": (heads, *[1] * axis),
            "dt_bias": (heads, *[self.key_size] * axis),
            "norm": (self.value_size,),
        }

    @property
    def kind(self) -> str:
        return words(
            super(GatedDeltaNet, self).kind,
            "vector gates" * (self.gates == "vector"),
            self.activation != "silu" and self.activation,
        )


def _in_stock(
    problem: GatedDeltaNet, call: Operands, tokens: Tokens, winner: Call | None = None
) -> list[mx.array]:
    """Run the recurrence as mlx-lm does, or by a `winner` of the rule, which takes no mask."""
    size, dtype = problem.key_size, tokens.v.dtype
    q = stock.rms_norm(tokens.q, None, problem.key_norm) * (1 / size)
    k = stock.rms_norm(tokens.k, None, problem.key_norm) * size**-0.5
    a = tokens.a.reshape(*q.shape[:2], *call.dt_bias.shape)
    decays = mx.exp(-mx.exp(call.a_log.astype(mx.float32)) * mx.logaddexp(a + call.dt_bias, 0))
    given = rule.Operands(k, q, tokens.v, decays, mx.sigmoid(tokens.b), call.state, tokens.mask)
    y, state = winner(*given.arrays) if winner else rule.by_mlx_lm(problem.rule, given)
    z = tokens.z.reshape(y.shape).astype(mx.float32)
    gate = mx.sigmoid(z) if problem.activation == "sigmoid" else z * mx.sigmoid(z)
    return [(gate * stock.rms_norm(y, call.norm, problem.norm)).astype(dtype).flatten(2), state]


def _in_float64(problem: GatedDeltaNet, call: Any, tokens: Tokens) -> list[Matrix]:
    q = normed(tokens.q, problem.key_norm) / problem.key_size
    k = normed(tokens.k, problem.key_norm) / problem.key_size**0.5
    a = tokens.a.reshape(*q.shape[:2], *call.dt_bias.shape)
    decays = np.exp(-np.exp(call.a_log) * np.logaddexp(a + call.dt_bias, 0))
    given = k, q, tokens.v, decays, sigmoid(tokens.b), call.state, tokens.mask
    y, state = verification.in_float64(problem.rule, *given)
    gate = sigmoid(tokens.z) * (tokens.z if problem.activation == "silu" else 1)
    return [(normed(y, problem.norm) * call.norm).reshape(gate.shape) * gate, state]


def _assemble(problem: GatedDeltaNet, calls: Sequence[Call]) -> Call:
    return mixer_formulas.stock_call(problem, partial(_in_stock, winner=calls[0]), padded=False)


OPERATION = mixer_formulas.operation(
    GatedDeltaNet,
    _in_stock,
    _in_float64,
    (
        GatedDeltaNet(1, 3),
        GatedDeltaNet(2, 4, 96, 16, 3, 2, "float16", "qkvz+ba", True, taps=3),
        GatedDeltaNet(
            *(2, 2, 32, 32, 3, 1, "float32", "q+k+v+z+b+a", False, "q+k+v"),
            gates="vector",
            activation="sigmoid",
        ),
        GatedDeltaNet(2, 2, 32, 16, batch=2, taps_first=True),
    ),
    assemble=_assemble,
)
