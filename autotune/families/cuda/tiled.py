"""Searches the tiled tensor-core GEMM, which unpacks quantized weights in registers.

`SPLIT_K` also splits K over blocks, and a second launch adds the parts in order.
"""

from collections.abc import Iterator
from itertools import islice

import mlx.core as mx

from autotune.backends import cuda
from autotune.backends.backend import Backend
from autotune.families.cuda import launching, tiling
from autotune.families.family import Family, Params, Plan
from autotune.ops.matmul.operands import Operands, row_count
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region
from autotune.ops.problem import cdiv

REDUCE = "cuda/reduce.cu"
_MOST_THREADS = 256


def split_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    blocks, cores = tiling.blocks(problem, params), backend.device.cores
    if params["splits"] > 1 and (blocks > cores or blocks * params["splits"] > 4 * cores):
        return "the card is full without so many parts"
    return None


def _padded_width(problem: Matmul, params: Params) -> int:
    return launching.tile_count(problem, params["bn"]) * params["bn"]


def scratch_bytes(problem: Matmul, params: Params) -> int:
    parts = params["splits"] if params["splits"] > 1 else 0
    return 4 * parts * problem.m * _padded_width(problem, params)


def split_plan(problem: Matmul, params: Params, backend: Backend, multiply: cuda.Kernel) -> Plan:
    bn, splits = params["bn"], params["splits"]
    if splits == 1:
        return launching.single_launch(problem, multiply, bn, params["bm"])
    tokens, tiles = 2 * _MOST_THREADS // bn, launching.tile_count(problem, bn)
    named = {"bn": bn, "splits": splits, "tokens": tokens}
    reduce = launching.build(problem, backend, REDUCE, named, tokens * bn // 2)

    def run(operands: Operands) -> list[mx.array]:
        x, m = operands.x, row_count(problem, operands.x)
        sizes, shape = (m, *problem.widths), (splits, m, _padded_width(problem, params))
        blocks = (tiles * cdiv(m, params["bm"]), splits)
        partials = multiply(operands.arrays, [shape], mx.float32, sizes, blocks)
        addends = [*(weight.bias for weight in operands.weights), operands.residual]
        inputs = [*partials, *(addend for addend in addends if addend is not None)]
        return launching.outputs(problem, reduce, inputs, x, (tiles * cdiv(m, tokens), 1))

    return run


def _tiled_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    return tiling.why_illegal(problem, params, backend, splits=1)


def _tiled_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    return tiling.first_guesses(problem, backend, splits=1)


def _tiled_plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    kernel = tiling.build(problem, params, backend)
    return launching.single_launch(problem, kernel, params["bn"], params["bm"])


TILED = Family(
    "cuda_tiled",
    frozenset({Region.SKINNY, Region.SPLIT_K, Region.STEEL}),
    tiling.SPACE,
    launching.tensor_core_unsupported,
    _tiled_plan,
    _tiled_illegal,
    _tiled_guesses,
    sources=(tiling.SOURCE,),
    operation="matmul",
    features=launching.EPILOGUES,
)


_SPLITS = (2, 4, 8, 16, 32)


def _split_k_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    reason = split_illegal(problem, params, backend)
    return reason or tiling.why_illegal(problem, params, backend, params["splits"])


def _split_k_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    # The parts that the widest tile needs to fill the card, and fewer with narrower tiles.
    needed = backend.device.cores / tiling.blocks(problem, {"bm": 128, "bn": 128})
    most = max((splits for splits in _SPLITS if splits <= needed), default=2)
    for splits in (s for s in reversed(_SPLITS) if s <= most):
        for tile in islice(tiling.first_guesses(problem, backend, splits), 3):
            yield {**tile, "splits": splits}


def _split_k_plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    return split_plan(problem, params, backend, tiling.build(problem, params, backend))


SPLIT_K = Family(
    "cuda_split_k",
    frozenset({Region.SPLIT_K}),
    # Blocks share K here, so few warps need to, and the parts are too short for long pipelines.
    {
        **tiling.SPACE,
        "bk": (64, 128, 256, 512),
        "wk": (1, 2, 4),
        "stages": (2, 3, 4),
        "splits": _SPLITS,
    },
    launching.tensor_core_unsupported,
    _split_k_plan,
    _split_k_illegal,
    _split_k_guesses,
    scratch_bytes,
    sources=(tiling.SOURCE, REDUCE),
    operation="matmul",
    features=launching.EPILOGUES,
)
