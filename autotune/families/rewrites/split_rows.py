"""Multiply a few rows at a time, to stay on a vector kernel and off a mostly empty tile."""

import mlx.core as mx

from autotune import expression
from autotune.backends.backend import Backend
from autotune.families.family import Family, Params, Plan
from autotune.families.rewrites import rewriting
from autotune.operands import Weight
from autotune.problem import LARGEST_EXACT_M, Problem
from autotune.regions.classifier import Region

# Every piece reads the whole weight again.
_MOST_PIECES = 4


def refusal(problem: Problem, backend: Backend) -> str | None:
    if not 2 <= problem.m <= LARGEST_EXACT_M:
        return f"it covers M of 2 to {LARGEST_EXACT_M}"
    return rewriting.refusal(problem, backend)


def objection(problem: Problem, params: Params, backend: Backend) -> str | None:
    if not params["rows"] < problem.m <= params["rows"] * _MOST_PIECES:
        return f"it must make 2 to {_MOST_PIECES} pieces"
    return None


def plan(problem: Problem, params: Params, backend: Backend) -> Plan:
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
)
