"""Rewrites one product as several smaller ones.

`EDGE` splits off the last few columns, so that the bulk of N takes MLX's aligned kernels.
`DEPTH` cuts K into a batch of shallower products, and adds their float32 results.
`ROWS` multiplies a few rows at a time, to stay on a vector kernel and off a mostly empty tile.
"""

import mlx.core as mx

from autotune import stock
from autotune.backends.backend import Backend
from autotune.families.family import Family, Params, Plan
from autotune.families.rewrites import rewriting
from autotune.ops.matmul.operands import Weight
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import LARGEST_EXACT_M, Region


def _edge_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.layout[1] != "t" or problem.batch > 1:
        return "only the rows of one NxK weight can be split without a copy"
    return rewriting.view_unsupported(problem, backend)


def _edge_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    if problem.n < 2 * params["align"] or problem.n % params["align"] == 0:
        return "N has no ragged edge at this alignment"
    return None


def _edge_plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    cut = problem.n - problem.n % params["align"]

    def product(x: mx.array, weight: Weight, addend: mx.array | None) -> mx.array:
        def piece(columns: slice) -> mx.array:
            rows = Weight(*(None if part is None else part[columns] for part in weight[:3]))
            share = None if addend is None else addend[..., columns]
            return rewriting.multiply(problem, x, rows, share)

        return mx.concatenate([piece(slice(cut)), piece(slice(cut, None))], axis=-1)

    return rewriting.plan_from(problem, product)


EDGE = Family(
    "split_edge",
    frozenset(Region),
    # MLX's vector kernels make 8 outputs at a time, and its tiles are 32 to 128 wide.
    {"align": (8, 32, 128)},
    _edge_unsupported,
    _edge_plan,
    _edge_illegal,
    scratch_bytes=rewriting.output_bytes,
    operation="matmul",
)


# A shallower part no longer hides the cost of starting a product.
_LEAST_DEPTH = 64


def _depth_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.quantization or problem.batch > 1:
        return "it needs one dense weight"
    if problem.dtype == "float32":
        # Any other type is converted, which makes an aligned copy.
        return rewriting.view_unsupported(problem, backend)
    return rewriting.why_unsupported(problem, backend)


def _depth_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    if problem.k % params["parts"] or problem.k // params["parts"] < _LEAST_DEPTH:
        return f"K does not divide into equal parts of {_LEAST_DEPTH} or more"
    return None


def _depth_plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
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


DEPTH = Family(
    "split_k",
    frozenset({Region.SPLIT_K}),
    {"parts": (2, 4, 8, 16)},
    _depth_unsupported,
    _depth_plan,
    _depth_illegal,
    scratch_bytes=scratch_bytes,
    operation="matmul",
)


# Every piece reads the whole weight again.
_MOST_PIECES = 4


def _rows_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if not 2 <= problem.m <= LARGEST_EXACT_M:
        return f"it covers M of 2 to {LARGEST_EXACT_M}"
    return rewriting.view_unsupported(problem, backend)


def _rows_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    if not params["rows"] < problem.m <= params["rows"] * _MOST_PIECES:
        return f"it must make 2 to {_MOST_PIECES} pieces"
    return None


def _rows_plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    step = params["rows"]

    def product(x: mx.array, weight: Weight, addend: mx.array | None) -> mx.array:
        def piece(first: int) -> mx.array:
            rows = (..., slice(first, first + step), slice(None))
            share = addend if addend is None or addend.ndim == 1 else addend[rows]
            return rewriting.multiply(problem, x[rows], weight, share)

        return mx.concatenate([piece(first) for first in range(0, problem.m, step)], axis=-2)

    return rewriting.plan_from(problem, product)


ROWS = Family(
    "split_rows",
    frozenset({Region.SKINNY}),
    {"rows": (1, 4, 8)},
    _rows_unsupported,
    _rows_plan,
    _rows_illegal,
    scratch_bytes=rewriting.output_bytes,
    operation="matmul",
)
