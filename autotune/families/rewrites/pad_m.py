"""Add rows of zeros, to reach an M at which MLX has a faster kernel."""

import mlx.core as mx

from autotune.backends import chips
from autotune.backends.backend import Backend
from autotune.families.family import Family, Params, Plan
from autotune.families.rewrites import rewriting
from autotune.ops.matmul import stock_kernels
from autotune.ops.matmul.operands import Weight
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import LARGEST_EXACT_M, Region

# MLX's quantized matrix-unit kernels start at 3, 4 or 6 rows on Metal, and its tiled kernels
# at 8 to 32.
_ROWS = (3, 4, 6, 8, 16, 32)
_MOST_GROWTH = 4


def why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if not 2 <= problem.m <= LARGEST_EXACT_M:
        return f"it covers M of 2 to {LARGEST_EXACT_M}"
    return rewriting.view_unsupported(problem, backend)


def why_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    # A CPU pays for every padded row, where a GPU's tile may have them for nothing.
    growth = 2 if backend.name == "cpu" else _MOST_GROWTH
    if not problem.m < params["rows"] <= growth * problem.m:
        return f"it must add rows, and end with at most {growth} times as many"
    return None


def first_guesses(problem: Matmul, backend: Backend) -> list[dict[str, int]]:
    """On an Apple chip, pad to the least M that reaches MLX's quantized matrix-unit kernel."""
    if backend.name != "metal":
        return []
    fast = stock_kernels.next_quantized_fast_m(
        problem, chips.of_device(backend.device, backend.environment)
    )
    return [{"rows": rows} for rows in _ROWS if fast and rows >= fast][:1]


def plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    def product(x: mx.array, weight: Weight, addend: mx.array | None) -> mx.array:
        widths = [(0, 0)] * (x.ndim - 2) + [(0, params["rows"] - problem.m), (0, 0)]
        if addend is not None and addend.ndim > 1:
            addend = mx.pad(addend, widths)
        return rewriting.multiply(problem, mx.pad(x, widths), weight, addend)[..., : problem.m, :]

    return rewriting.plan_from(problem, product)


def scratch_bytes(problem: Matmul, params: Params) -> int:
    return problem.batch * params["rows"] * (problem.k + problem.n) * problem.item_bytes


FAMILY = Family(
    "pad_m",
    frozenset({Region.SKINNY}),
    {"rows": _ROWS},
    why_unsupported,
    plan,
    why_illegal,
    first_guesses,
    scratch_bytes,
    operation="matmul",
)
