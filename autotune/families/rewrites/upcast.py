"""Multiply in float32: processors without half-precision arithmetic convert only once."""

import mlx.core as mx

from autotune.backends.backend import Backend
from autotune.families.family import Family, Params, Plan
from autotune.families.rewrites import rewriting
from autotune.ops.matmul.operands import Weight
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region


def why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.dtype == "float32":
        return "the operands are float32 already"
    if problem.quantization:
        # Only a dense weight is converted, which makes an aligned copy.
        return rewriting.view_unsupported(problem, backend)
    return rewriting.why_unsupported(problem, backend)


def plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    def product(x: mx.array, weight: Weight, addend: mx.array | None) -> mx.array:
        addend = None if addend is None else addend.astype(mx.float32)
        weight = rewriting.in_float32(rewriting.after(x, weight, backend))
        return rewriting.multiply(problem, x.astype(mx.float32), weight, addend)

    return rewriting.plan_from(problem, product)


def scratch_bytes(problem: Matmul, params: Params) -> int:
    widened = rewriting.weight_count(problem)
    if packing := problem.quantization:
        widened = 2 * widened // packing.group_size if packing.affine else 0
    return 4 * (rewriting.x_count(problem) + widened + rewriting.output_count(problem))


FAMILY = Family(
    "upcast",
    frozenset(Region),
    {},
    why_unsupported,
    plan,
    scratch_bytes=scratch_bytes,
    operation="matmul",
)
