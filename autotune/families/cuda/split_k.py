"""The tiled GEMM with K split over blocks, and a second launch that adds the parts in order."""

from collections.abc import Iterator
from itertools import islice

import mlx.core as mx

from autotune.backends.backend import Backend
from autotune.families.cuda import launching, tiling
from autotune.families.family import Family, Params, Plan
from autotune.operands import Operands, output_shapes, row_count
from autotune.problem import Problem, cdiv
from autotune.regions.classifier import Region

_REDUCE = "cuda/reduce.cu"
_REDUCE_THREADS = 256
_SPLITS = (2, 4, 8, 16, 32)


def objection(problem: Problem, params: Params, backend: Backend) -> str | None:
    blocks, cores = tiling.blocks(problem, params), backend.device.cores
    if blocks > cores or blocks * params["splits"] > 4 * cores:
        return "the card is full without so many parts"
    return tiling.objection(problem, params, backend, params["splits"])


def seeds(problem: Problem, backend: Backend) -> Iterator[Params]:
    # The parts that the widest tile needs to fill the card, and fewer with narrower tiles.
    needed = backend.device.cores / tiling.blocks(problem, {"bm": 128, "bn": 128})
    most = max((splits for splits in _SPLITS if splits <= needed), default=2)
    for splits in (s for s in reversed(_SPLITS) if s <= most):
        for tile in islice(tiling.seeds(problem, backend, splits), 3):
            yield {**tile, "splits": splits}


def _padded_width(problem: Problem, params: Params) -> int:
    return launching.tile_count(problem, params["bn"]) * params["bn"]


def scratch_bytes(problem: Problem, params: Params) -> int:
    return 4 * params["splits"] * problem.m * _padded_width(problem, params)


def plan(problem: Problem, params: Params, backend: Backend) -> Plan:
    bn, splits = params["bn"], params["splits"]
    tokens, tiles = 2 * _REDUCE_THREADS // bn, launching.tile_count(problem, bn)
    multiply = tiling.build(problem, params, backend)
    named = {"bn": bn, "splits": splits, "tokens": tokens}
    reduce = launching.build(problem, backend, _REDUCE, named, _REDUCE_THREADS)

    def run(operands: Operands) -> list[mx.array]:
        x, m = operands.x, row_count(problem, operands.x)
        sizes, shape = (m, *problem.widths), (splits, m, _padded_width(problem, params))
        blocks = (tiles * cdiv(m, params["bm"]), splits)
        partials = multiply(operands.arrays, [shape], mx.float32, sizes, blocks)
        addends = [*(weight.bias for weight in operands.weights), operands.residual]
        inputs = [*partials, *(addend for addend in addends if addend is not None)]
        shapes = output_shapes(problem, x)
        return reduce(inputs, shapes, x.dtype, sizes, (tiles * cdiv(m, tokens), 1))

    return run


FAMILY = Family(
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
    launching.tensor_core_refusal,
    plan,
    objection,
    seeds,
    scratch_bytes,
    sources=(tiling.SOURCE, _REDUCE),
)
