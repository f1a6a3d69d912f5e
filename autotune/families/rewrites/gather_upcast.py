"""An expert product in float32, with the weights unpacked first, for a processor's BLAS."""

import mlx.core as mx

from autotune import stock
from autotune.backends.backend import Backend
from autotune.families.family import Family, Params, Plan
from autotune.families.rewrites import rewriting
from autotune.ops.experts import expression
from autotune.ops.experts.operands import Operands, unflatten
from autotune.ops.experts.problem import FEATURES, ExpertProduct
from autotune.ops.matmul.operands import Weight


def why_unsupported(problem: ExpertProduct, backend: Backend) -> str | None:
    if backend.name != "cpu":
        return "on a GPU, writing the weights out costs more than the product"
    if problem.quantization is None and problem.dtype == "float32":
        return "the operands are dense float32 already"
    return None


def plan(problem: ExpertProduct, params: Params, backend: Backend) -> Plan:
    bare, packing = (*problem.parts, problem)[0], problem.quantization

    def product(*arrays: mx.array) -> list[mx.array]:
        x, (weight,), indices, _, _ = unflatten(bare, arrays)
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


def scratch_bytes(problem: ExpertProduct, params: Params) -> int:
    weights = min(problem.choices, problem.experts) * problem.stacks * problem.n * problem.k
    return 4 * (weights + problem.choices * (problem.k + problem.stacks * problem.n))


FAMILY = Family(
    "gather_upcast",
    frozenset(),
    {},
    why_unsupported,
    plan,
    scratch_bytes=scratch_bytes,
    operation="experts",
    features=FEATURES,
)
