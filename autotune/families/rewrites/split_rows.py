"""Multiply a few rows at a time, to stay on a vector kernel and off a mostly empty tile."""

import mlx.core as mx

from autotune.backends.backend import Backend
from autotune.families.family import Family, Params, Plan
from autotune.families.rewrites import rewriting
from autotune.ops.matmul import expression
from autotune.ops.matmul.operands import Weight
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import LARGEST_EXACT_M, Region

# Every piece reads the whole weight again.
_MOST_PIECES = 4


def refusal(problem: Matmul, backend: Backend) -> str | None:
    if not 2 <= problem.m <= LARGEST_EXACT_M:
        return f"it covers M of 2 to {LARGEST_EXACT_M}"
    return rewriting.refusal(problem, backend)


def objection(problem: Matmul, params: Params, backend: Backend) -> str | None:
    if not params["rows"] < problem.m <= params["rows"] * _MOST_PIECES:
        return f"it must make 2 to {_MOST_PIECES} pieces"
    return None


def plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    rows = params["rows"]

    def product(x: mx.array, weight: Weight) -> mx.array:
        pieces = mx.split(x, list(range(rows, problem.m, rows)), axis=-2)
        return mx.concatenate([expression.product(problem, p, weight) for p in pieces], axis=-2)

    return rewriting.plan_from(problem, product)


FAMILY = Family(
    "split_rows",
    frozenset({Region.SKINNY}),
    {"rows": (1, 4, 8)},
    refusal,
    plan,
    objection,
    scratch_bytes=rewriting.output_bytes,
    operation="matmul",
)
