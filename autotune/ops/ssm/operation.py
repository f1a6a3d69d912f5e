"""Declares Mamba-2's mixer, and computes its recurrence in stock MLX and in float64."""

from dataclasses import dataclass
from math import inf
from typing import Annotated, Any, ClassVar

import mlx.core as mx
import numpy as np

from autotune import stock
from autotune.errors import AutotuneError
from autotune.ops import mixer_formulas
from autotune.ops.accuracy import Matrix
from autotune.ops.fields import Flag, Size, such_that, unless
from autotune.ops.gated_delta.stock import mlx_lm_module, on_metal
from autotune.ops.mixer import Convolutions, Grouping, Mixer
from autotune.ops.mixer_formulas import Tokens, normed, sigmoid
from autotune.ops.problem import words

MODULE = "mlx_lm.models.ssm"
SCAN, KERNEL = "ssm_attn", "ssm_update_kernel"
# The first parameters of both. Only the scan has the last two.
ARGUMENTS = ("x", "A_log", "B", "C", "D", "dt", "dt_bias", "state", "limits", "mask", "lengths")

_check_dt = such_that(lambda v: type(v) in (int, float) and 0 <= v < 1e30, "a number from 0")


@dataclass(frozen=True, slots=True)
class Ssm(Mixer):
    """Mamba-2's mixer. Its groups are the key heads, and its state's size is `key_size`.

    The output is gated, and then normed over each group. With no `norm` it is only gated.

    Attributes:
        least_dt, most_dt: What a token's time step is clipped to. None is no bound.
    """

    operation: ClassVar[str] = "ssm"
    letters: ClassVar[str] = "qkvza"

    value_size: Size = 64
    projections: Grouping = "zvkqa"
    convolutions: Convolutions = "vkq"
    conv_bias: Flag = True
    least_dt: Annotated[float, _check_dt] = 0.0
    most_dt: Annotated[float | None, unless(None, _check_dt)] = None

    def check(self) -> None:
        Mixer.check(self)
        for name in ("least_dt", "most_dt"):
            if (bound := getattr(self, name)) is not None:
                object.__setattr__(self, name, float(bound))
        if self.least_dt > self.limits[1]:
            raise AutotuneError("least_dt is over most_dt")

    @property
    def limits(self) -> tuple[float, float]:
        return self.least_dt, inf if self.most_dt is None else self.most_dt

    @property
    def norm_width(self) -> int:
        return self.width // self.key_heads

    @property
    def replaces_kernel(self) -> bool:
        """The kernel takes padding for a token. The scan gives it a time step of zero."""
        return self.tokens == 1 and on_metal()

    @property
    def small_weights(self) -> dict[str, tuple[int, ...]]:
        each = dict.fromkeys(("a_log", "dt_bias", "skip"), (self.value_heads,))
        return {**each, "norm": (self.width,)} if self.norm else {**each}

    @property
    def kind(self) -> str:
        clipped = self.limits != (0, inf) and "dt={:g}..{:g}".format(*self.limits)
        return words(super(Ssm, self).kind, clipped)


def _in_stock(problem: Ssm, call: Any, tokens: Tokens) -> list[mx.array]:
    q, k, v, z, a, _, mask = tokens
    given = v, call.a_log, k, q, call.skip.astype(v.dtype), a, call.dt_bias, call.state
    y, state = mlx_lm_module(MODULE).ssm_update(*given, problem.limits, mask)
    y = z * mx.sigmoid(z) * y.flatten(2)
    if problem.norm:
        groups = y.reshape(*y.shape[:2], -1, problem.norm_width)
        y = (call.norm * stock.rms_norm(groups, None, problem.norm).flatten(2)).astype(y.dtype)
    return [y, state]


def _in_float64(problem: Ssm, call: Any, tokens: Tokens) -> list[Matrix]:
    q, k, v, z, a, _, mask = tokens
    steps = np.clip(np.logaddexp(a + call.dt_bias, 0), *problem.limits)
    steps = steps if problem.replaces_kernel else steps * mask[..., None]
    decays, written = np.exp(-np.exp(call.a_log) * steps), steps[..., None] * v
    state, y = call.state, call.skip[:, None] * v
    for t in range(y.shape[1]):
        state = state * decays[:, t, :, None, None] + written[:, t, ..., None] * k[:, t, :, None]
        y[:, t] += (state @ q[:, t, ..., None])[..., 0]
    y = y.reshape(z.shape) * z * sigmoid(z)
    if problem.norm:
        groups = y.reshape(*y.shape[:2], -1, problem.norm_width)
        y = normed(groups, problem.norm).reshape(z.shape) * call.norm
    return [y, state]


OPERATION = mixer_formulas.operation(
    Ssm,
    _in_stock,
    _in_float64,
    (
        Ssm(2, 6, norm=1e-5),
        Ssm(1, 3, 64, 48, 5, 2, "float16", least_dt=0.02, most_dt=0.25),
        Ssm(2, 4, 32, 16, 3, 1, "float32", taps=2, conv_bias=False, norm=1e-6),
    ),
)
