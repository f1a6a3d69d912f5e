"""K split over blocks: the launch of a tiled kernel, and a second that adds its parts in order."""

import mlx.core as mx

from autotune.backends import cuda
from autotune.backends.backend import Backend
from autotune.families.cuda import launching, tiling
from autotune.families.family import Params, Plan
from autotune.ops.matmul.operands import Operands, row_count
from autotune.ops.matmul.problem import Matmul
from autotune.ops.problem import cdiv

SOURCE = "cuda/reduce.cu"
_MOST_THREADS = 256


def why_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    blocks, cores = tiling.blocks(problem, params), backend.device.cores
    if params["splits"] > 1 and (blocks > cores or blocks * params["splits"] > 4 * cores):
        return "the card is full without so many parts"
    return None


def _padded_width(problem: Matmul, params: Params) -> int:
    return launching.tile_count(problem, params["bn"]) * params["bn"]


def scratch_bytes(problem: Matmul, params: Params) -> int:
    parts = params["splits"] if params["splits"] > 1 else 0
    return 4 * parts * problem.m * _padded_width(problem, params)


def plan(problem: Matmul, params: Params, backend: Backend, multiply: cuda.Kernel) -> Plan:
    bn, splits = params["bn"], params["splits"]
    if splits == 1:
        return launching.single_launch(problem, multiply, bn, params["bm"])
    tokens, tiles = 2 * _MOST_THREADS // bn, launching.tile_count(problem, bn)
    named = {"bn": bn, "splits": splits, "tokens": tokens}
    reduce = launching.build(problem, backend, SOURCE, named, tokens * bn // 2)

    def run(operands: Operands) -> list[mx.array]:
        x, m = operands.x, row_count(problem, operands.x)
        sizes, shape = (m, *problem.widths), (splits, m, _padded_width(problem, params))
        blocks = (tiles * cdiv(m, params["bm"]), splits)
        partials = multiply(operands.arrays, [shape], mx.float32, sizes, blocks)
        addends = [*(weight.bias for weight in operands.weights), operands.residual]
        inputs = [*partials, *(addend for addend in addends if addend is not None)]
        return launching.outputs(problem, reduce, inputs, x, (tiles * cdiv(m, tokens), 1))

    return run
