"""Split off the last few columns, so that the bulk of N takes MLX's aligned kernels."""

import mlx.core as mx

from autotune.backends.backend import Backend
from autotune.families.family import Family, Params, Plan
from autotune.families.rewrites import rewriting
from autotune.ops.matmul.operands import Weight
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region


def why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.layout[1] != "t" or problem.batch > 1:
        return "only the rows of one NxK weight can be split without a copy"
    return rewriting.view_unsupported(problem, backend)


def why_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    if problem.n < 2 * params["align"] or problem.n % params["align"] == 0:
        return "N has no ragged edge at this alignment"
    return None


def plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    cut = problem.n - problem.n % params["align"]

    def product(x: mx.array, weight: Weight, addend: mx.array | None) -> mx.array:
        def piece(columns: slice) -> mx.array:
            rows = Weight(*(None if part is None else part[columns] for part in weight[:3]))
            share = None if addend is None else addend[..., columns]
            return rewriting.multiply(problem, x, rows, share)

        return mx.concatenate([piece(slice(cut)), piece(slice(cut, None))], axis=-1)

    return rewriting.plan_from(problem, product)


FAMILY = Family(
    "split_edge",
    frozenset(Region),
    # MLX's vector kernels make 8 outputs at a time, and its tiles are 32 to 128 wide.
    {"align": (8, 32, 128)},
    why_unsupported,
    plan,
    why_illegal,
    scratch_bytes=rewriting.output_bytes,
    operation="matmul",
)
