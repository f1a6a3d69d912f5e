"""Unpack the whole weight at the memory's speed, then multiply by MLX's dense product.

The same launch copies x, because cuBLAS fails on a misaligned view and Python cannot see one.

Parameters:
    pieces: How many pieces of eight elements each thread has in flight.
"""

import mlx.core as mx

from autotune import stock
from autotune.backends.backend import Backend
from autotune.families.cuda import launching
from autotune.families.family import Family, Params, Plan
from autotune.families.rewrites import rewriting
from autotune.ops.matmul import expression
from autotune.ops.matmul.operands import Weight
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region
from autotune.ops.problem import LARGEST_SIZE, cdiv

_SOURCE = "cuda/dequantize.cu"
_THREADS, _PIECE = 256, 8
# Up to here, writing the weight out and reading it again takes longer than the whole product.
_FEW_ROWS = 128


def _stream(problem: Matmul) -> Matmul:
    """All that the kernel is compiled for: it reads the weight as one long row of groups."""
    assert problem.quantization is not None
    return Matmul(1, 1, problem.quantization.group_size, problem.dtype, "nt", problem.quantization)


def _elements(problem: Matmul) -> int:
    return rewriting.x_count(problem) + rewriting.weight_count(problem)


def refusal(problem: Matmul, backend: Backend) -> str | None:
    if problem.quantization is None:
        return "the weight is not quantized"
    if problem.m <= _FEW_ROWS:
        return f"M up to {_FEW_ROWS} cannot repay writing the weight out"
    if problem.k % _PIECE:
        return f"it copies x in pieces of {_PIECE}, which K must be a multiple of"
    if _elements(problem) > _PIECE * LARGEST_SIZE:
        return "it counts pieces in 32 bits"
    reason = rewriting.refusal(problem, backend)
    return reason or launching.tensor_core_refusal(_stream(problem), backend)


def seeds(problem: Matmul, backend: Backend) -> list[Params]:
    return [{"pieces": 4}]


def plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    named = {**params, "threads": _THREADS}
    unpack = launching.build(_stream(problem), backend, _SOURCE, named, _THREADS)
    stored = (problem.n, problem.k) if problem.layout == "nt" else (problem.k, problem.n)
    weight_pieces, block = rewriting.weight_count(problem) // _PIECE, _THREADS * params["pieces"]
    weight_blocks = cdiv(weight_pieces, block)

    def product(x: mx.array, weight: Weight, addend: mx.array | None) -> mx.array:
        inputs = [x, *(part for part in weight[:3] if part is not None)]
        shapes = [tuple(x.shape), (*weight.values.shape[:-2], *stored)]
        x_pieces = x.size // _PIECE
        blocks = (weight_blocks + cdiv(x_pieces, block), 1)
        x, dense = unpack(inputs, shapes, x.dtype, (x_pieces, weight_pieces, weight_blocks), blocks)
        return stock.matmul(x, expression.oriented(dense, problem.layout[1]))

    return rewriting.plan_from(problem, product)


def scratch_bytes(problem: Matmul, params: Params) -> int:
    return _elements(problem) * problem.item_bytes


FAMILY = Family(
    "cuda_dequantize",
    frozenset({Region.SPLIT_K, Region.STEEL}),
    {"pieces": (2, 4, 8)},
    refusal,
    plan,
    seeds=seeds,
    scratch_bytes=scratch_bytes,
    sources=(_SOURCE,),
    operation="matmul",
)
