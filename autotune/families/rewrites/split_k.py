"""Cut K into a batch of shallower products, and add their float32 results."""

import mlx.core as mx

from autotune import stock
from autotune.backends.backend import Backend
from autotune.families.family import Family, Params, Plan
from autotune.families.rewrites import rewriting
from autotune.ops.matmul.operands import Weight
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region

# A shallower part no longer hides the cost of starting a product.
_LEAST_DEPTH = 64


def why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.quantization or problem.batch > 1:
        return "it needs one dense weight"
    if problem.dtype == "float32":
        # Any other type is converted, which makes an aligned copy.
        return rewriting.view_unsupported(problem, backend)
    return rewriting.why_unsupported(problem, backend)


def why_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    if problem.k % params["parts"] or problem.k // params["parts"] < _LEAST_DEPTH:
        return f"K does not divide into equal parts of {_LEAST_DEPTH} or more"
    return None


def plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    parts = params["parts"]

    def product(x: mx.array, weight: Weight, addend: mx.array | None) -> mx.array:
        left = x.astype(mx.float32).reshape(x.shape[0], parts, -1).swapaxes(0, 1)
        right = rewriting.after(x, weight, backend).values.astype(mx.float32)
        if problem.layout[1] == "t":
            right = right.reshape(problem.n, parts, -1).transpose(1, 2, 0)
        else:
            right = right.reshape(parts, -1, problem.n)
        y = stock.matmul(left, right).sum(axis=0)
        return y if addend is None else y + addend

    return rewriting.plan_from(problem, product)


def scratch_bytes(problem: Matmul, params: Params) -> int:
    return rewriting.float32_bytes(problem) + 4 * params["parts"] * rewriting.output_count(problem)


FAMILY = Family(
    "split_k",
    frozenset({Region.SPLIT_K}),
    {"parts": (2, 4, 8, 16)},
    why_unsupported,
    plan,
    why_illegal,
    scratch_bytes=scratch_bytes,
    operation="matmul",
)
