"""Multiply a few rows at a time, to stay on a vector kernel and off a mostly empty tile."""

import mlx.core as mx

from autotune.backends.backend import Backend
from autotune.families.family import Family, Params, Plan
from autotune.families.rewrites import rewriting
from autotune.ops.matmul.operands import Weight
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import LARGEST_EXACT_M, Region

# Every piece reads the whole weight again.
_MOST_PIECES = 4


def why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if not 2 <= problem.m <= LARGEST_EXACT_M:
        return f"it covers M of 2 to {LARGEST_EXACT_M}"
    return rewriting.view_unsupported(problem, backend)


def why_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    if not params["rows"] < problem.m <= params["rows"] * _MOST_PIECES:
        return f"it must make 2 to {_MOST_PIECES} pieces"
    return None


def plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    step = params["rows"]

    def product(x: mx.array, weight: Weight, addend: mx.array | None) -> mx.array:
        def piece(first: int) -> mx.array:
            rows = (..., slice(first, first + step), slice(None))
            share = addend if addend is None or addend.ndim == 1 else addend[rows]
            return rewriting.multiply(problem, x[rows], weight, share)

        return mx.concatenate([piece(first) for first in range(0, problem.m, step)], axis=-2)

    return rewriting.plan_from(problem, product)


FAMILY = Family(
    "split_rows",
    frozenset({Region.SKINNY}),
    {"rows": (1, 4, 8)},
    why_unsupported,
    plan,
    why_illegal,
    scratch_bytes=rewriting.output_bytes,
    operation="matmul",
)
