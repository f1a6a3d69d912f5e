"""Split off the last few columns, so that the bulk of N takes MLX's aligned kernels."""

import mlx.core as mx

from autotune.backends.backend import Backend
from autotune.families.family import Family, Params, Plan
from autotune.families.rewrites import rewriting
from autotune.ops.matmul import expression
from autotune.ops.matmul.operands import Weight
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region


def refusal(problem: Matmul, backend: Backend) -> str | None:
    if problem.layout[1] != "t" or problem.batch > 1:
        return "only the rows of one NxK weight can be split without a copy"
    return rewriting.refusal(problem, backend)


def objection(problem: Matmul, params: Params, backend: Backend) -> str | None:
    if problem.n < 2 * params["align"] or problem.n % params["align"] == 0:
        return "N has no ragged edge at this alignment"
    return None


def plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    cut = problem.n - problem.n % params["align"]

    def product(x: mx.array, weight: Weight) -> mx.array:
        pieces = [
            Weight(*(None if part is None else part[rows] for part in weight[:3]))
            for rows in (slice(cut), slice(cut, None))
        ]
        return mx.concatenate([expression.product(problem, x, p) for p in pieces], axis=-1)

    return rewriting.plan_from(problem, product)


FAMILY = Family(
    "split_edge",
    frozenset(Region),
    # cuBLAS wants multiples of 8, MLX's Metal tiles 32, and its quantized CUDA GEMM 128.
    {"align": (8, 32, 128)},
    refusal,
    plan,
    objection,
    scratch_bytes=rewriting.output_bytes,
    operation="matmul",
)
