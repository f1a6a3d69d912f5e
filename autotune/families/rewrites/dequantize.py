"""Unpack the whole weight, then multiply densely: many rows share the cost of unpacking."""

import mlx.core as mx

from autotune import stock
from autotune.backends.backend import Backend
from autotune.families.family import Family, Params, Plan
from autotune.families.rewrites import rewriting
from autotune.ops.matmul import expression
from autotune.ops.matmul.operands import Weight
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region


def why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.quantization is None:
        return "the weight is not quantized"
    if problem.m == 1:
        return "one row cannot repay writing the weight out"
    return rewriting.why_unsupported(problem, backend)


def why_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    if params["upcast"] and problem.dtype == "float32":
        return "the operands are float32 already"
    return None


def _unpacks_in_float32(problem: Matmul) -> bool:
    """A scale times a code can be twice the largest weight, which float16 may not hold."""
    return problem.dtype == "float16" and bool(problem.quantization and problem.quantization.affine)


def plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    assert problem.quantization is not None
    keywords = problem.quantization.keywords

    def product(x: mx.array, weight: Weight, addend: mx.array | None) -> mx.array:
        weight = rewriting.after(x, weight, backend)
        if params["upcast"]:
            x, weight = x.astype(mx.float32), rewriting.in_float32(weight)
        elif backend.name == "cuda":
            # cuBLAS fails on a misaligned view, and padding always makes a new array.
            x = mx.pad(x, 0)
        if _unpacks_in_float32(problem):
            weight = rewriting.in_float32(weight)
        dense = mx.dequantize(*weight[:3], dtype=x.dtype, **keywords)
        return stock.matmul(x, expression.oriented(dense, problem.layout[1]))

    return rewriting.plan_from(problem, product)


def scratch_bytes(problem: Matmul, params: Params) -> int:
    if not params["upcast"]:
        each = problem.item_bytes + 4 * _unpacks_in_float32(problem)
        return rewriting.weight_count(problem) * each
    return rewriting.float32_bytes(problem)


FAMILY = Family(
    "dequantize",
    frozenset({Region.SKINNY, Region.SPLIT_K, Region.STEEL}),
    {"upcast": (0, 1)},
    why_unsupported,
    plan,
    why_illegal,
    scratch_bytes=scratch_bytes,
    operation="matmul",
)
