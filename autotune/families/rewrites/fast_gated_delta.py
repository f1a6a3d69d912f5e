"""Run the gated delta rule by MLX's own `mx.fast.gated_delta_update`, which mlx-lm never calls."""

from collections.abc import Sequence
from functools import partial

import mlx.core as mx

from autotune import stock
from autotune.backends.backend import Backend
from autotune.families.family import Family, Params, Plan
from autotune.ops.gated_delta.operands import Operands
from autotune.ops.gated_delta.problem import GatedDelta
from autotune.ops.gated_delta.stock import Rule, results, runs_kernel


def why_unsupported(problem: GatedDelta, backend: Backend) -> str | None:
    if problem.gradient and backend.name == "cuda":
        return "MLX has no kernel for this gradient on CUDA"
    return None


def plan(problem: GatedDelta, params: Params, backend: Backend) -> Plan:
    def update(call: Operands) -> Sequence[mx.array]:
        gates, state = call.gates, call.state
        if backend.name == "cuda":
            # MLX's kernel loads these 16 bytes at a time, and a view may start anywhere.
            gates, state = gates + 0 if gates.ndim == 4 else gates, state + 0
        return stock.gated_delta(call.queries, call.keys, call.values, gates, call.rates, state)

    return partial(results, partial(_masked, problem, update) if problem.masked else update)


def _masked(problem: GatedDelta, update: Rule, call: Operands) -> Sequence[mx.array]:
    """Make each masked token one that changes nothing, since MLX's kernels take no mask."""
    assert call.mask is not None
    heads, elements = call.mask[:, :, None], call.mask[:, :, None, None]
    gates = mx.where(elements if call.gates.ndim == 4 else heads, call.gates, 1)
    keys, values = (mx.where(elements, each, 0) for each in (call.keys, call.values))
    idle = Operands(keys, call.queries, values, gates, mx.where(heads, call.rates, 0), call.state)
    if runs_kernel(problem):
        output, state = update(idle)
        return mx.where(elements, output, 0), state
    # The loop still gives such a token the output that it would have had. For the state S before
    # it, that is S(g(q - wk)) + wv with w = rate * (k . q), and so a reading with another query.
    spread = partial(mx.repeat, repeats=problem.value_heads // problem.key_heads, axis=2)
    k, q = (spread(each).astype(mx.float32) for each in (call.keys, call.queries))
    weight = call.rates[..., None] * (k * q).sum(-1, keepdims=True)
    other = call.gates.reshape(*call.rates.shape, -1) * (q - weight * k)
    queries = mx.where(elements, q, other).astype(keys.dtype)
    output, state = update(idle._replace(keys=spread(keys), queries=queries))
    return mx.where(elements, output, output + weight * call.values).astype(keys.dtype), state


FAMILY = Family(
    "mx_gated_delta", frozenset({"gated_delta"}), {}, why_unsupported, plan, operation="gated_delta"
)
