"""Rewrites a product to convert its weights first.

`UPCAST` multiplies in float32, so that a processor without half precision converts only once.
`DEQUANTIZE` unpacks the whole weight and multiplies densely, so that many rows share that cost.
`GATHER_UPCAST` does both for an expert product, which then runs in the processor's BLAS.
"""

import mlx.core as mx

from autotune import stock
from autotune.backends.backend import Backend
from autotune.families.family import Family, Params, Plan
from autotune.families.rewrites import rewriting
from autotune.ops.experts import expression
from autotune.ops.experts.operands import Operands, unflatten
from autotune.ops.experts.problem import FEATURES, ExpertProduct
from autotune.ops.matmul.expression import oriented
from autotune.ops.matmul.operands import Weight
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region


def _upcast_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.dtype == "float32":
        return "the operands are float32 already"
    if problem.quantization:
        # Only a dense weight is converted, which makes an aligned copy.
        return rewriting.view_unsupported(problem, backend)
    return rewriting.why_unsupported(problem, backend)


def _upcast_plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    def product(x: mx.array, weight: Weight, addend: mx.array | None) -> mx.array:
        addend = None if addend is None else addend.astype(mx.float32)
        weight = rewriting.in_float32(rewriting.after(x, weight, backend))
        return rewriting.multiply(problem, x.astype(mx.float32), weight, addend)

    return rewriting.plan_from(problem, product)


def _upcast_scratch(problem: Matmul, params: Params) -> int:
    widened = rewriting.weight_count(problem)
    if packing := problem.quantization:
        widened = 2 * widened // packing.group_size if packing.affine else 0
    return 4 * (rewriting.x_count(problem) + widened + rewriting.output_count(problem))


UPCAST = Family(
    "upcast",
    frozenset(Region),
    {},
    _upcast_unsupported,
    _upcast_plan,
    scratch_bytes=_upcast_scratch,
    operation="matmul",
)


def _dequantize_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.quantization is None:
        return "the weight is not quantized"
    if problem.m == 1:
        return "one row cannot repay writing the weight out"
    return rewriting.why_unsupported(problem, backend)


def _dequantize_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    if params["upcast"] and problem.dtype == "float32":
        return "the operands are float32 already"
    return None


def _unpacks_in_float32(problem: Matmul) -> bool:
    """Tell whether a scale times a code could overflow float16, and so needs float32."""
    return problem.dtype == "float16" and bool(problem.quantization and problem.quantization.affine)


def _dequantize_plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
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
        return stock.matmul(x, oriented(dense, problem.layout[1]))

    return rewriting.plan_from(problem, product)


def _dequantize_scratch(problem: Matmul, params: Params) -> int:
    if not params["upcast"]:
        each = problem.item_bytes + 4 * _unpacks_in_float32(problem)
        return rewriting.weight_count(problem) * each
    return rewriting.float32_bytes(problem)


DEQUANTIZE = Family(
    "dequantize",
    frozenset({Region.SKINNY, Region.SPLIT_K, Region.STEEL}),
    {"upcast": (0, 1)},
    _dequantize_unsupported,
    _dequantize_plan,
    _dequantize_illegal,
    scratch_bytes=_dequantize_scratch,
    operation="matmul",
)


def _gather_upcast_unsupported(problem: ExpertProduct, backend: Backend) -> str | None:
    if backend.name != "cpu":
        return "on a GPU, writing the weights out costs more than the product"
    if problem.quantization is None and problem.dtype == "float32":
        return "the operands are dense float32 already"
    return None


def _gather_upcast_plan(problem: ExpertProduct, params: Params, backend: Backend) -> Plan:
    bare, packing = problem.bare, problem.quantization

    def product(*arrays: mx.array) -> list[mx.array]:
        x, (weight,), indices, *_ = unflatten(bare, arrays)
        if indices.size < problem.experts:
            chosen = indices.reshape(-1)
            weight = Weight(weight.values[chosen], *(_rows(part, chosen) for part in weight[1:]))
            indices = mx.arange(indices.size).reshape(indices.shape)
        weight = rewriting.in_float32(weight)
        w = (
            mx.dequantize(*weight[:3], dtype=mx.float32, **packing.keywords)
            if packing
            else weight[0]
        )
        w = w.swapaxes(-1, -2) if problem.transpose else w
        return [stock.gather_mm(x.astype(mx.float32), w, rhs_indices=indices)]

    call = expression.assemble(problem, [product] * problem.stacks)

    def run(operands: Operands) -> list[mx.array]:
        indices = mx.minimum(operands.indices.astype(mx.uint32), problem.experts - 1)
        return [call(*operands._replace(indices=indices).arrays)[0].astype(operands.x.dtype)]

    return run


def _rows(part: mx.array | None, chosen: mx.array) -> mx.array | None:
    return None if part is None else part[chosen]


def _gather_upcast_scratch(problem: ExpertProduct, params: Params) -> int:
    weights = min(problem.choices, problem.experts) * problem.stacks * problem.n * problem.k
    return 4 * (weights + problem.choices * (problem.k + problem.stacks * problem.n))


GATHER_UPCAST = Family(
    "gather_upcast",
    frozenset(),
    {},
    _gather_upcast_unsupported,
    _gather_upcast_plan,
    scratch_bytes=_gather_upcast_scratch,
    operation="experts",
    features=FEATURES - {"shared"},
)
