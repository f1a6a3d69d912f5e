"""Searches the kernels whose grid has a layer for each weight of a batch.

`SKINNY` serves few tokens, as in the per-head products of latent attention, and `TILED` many.
`PACKED_NN` serves quantized weights with `transpose=False`, as in a gradient.

Parameters of `PACKED_NN`:
    bm: A block's tokens.
    warps, wn: Warps that share K, and such teams side by side, each with 64 columns.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product

import mlx.core as mx

from autotune.backends import cuda
from autotune.backends.backend import Backend
from autotune.families.cuda import launching, streaming, tiling
from autotune.families.cuda.streaming import MOST_TOKENS
from autotune.families.family import Family, Params, Plan
from autotune.ops.matmul.operands import Operands, output_shapes, row_count
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region
from autotune.ops.problem import cdiv


def _size_unsupported(problem: Matmul) -> str | None:
    if problem.batch > streaming.MOST_MATRICES or problem.batch * problem.m > 2**30:
        return f"it covers batches up to {streaming.MOST_MATRICES}, with 2^30 rows in all"
    return None


def _unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.batch == 1:
        return "it serves a batch of weights"
    one = replace(problem, batch=1)
    return _size_unsupported(problem) or launching.tensor_core_unsupported(one, backend)


def _layer_blocks(problem: Matmul, columns: int, tokens: int) -> int:
    """Count the blocks for one weight, if each takes so many output columns and tokens."""
    return cdiv(problem.n, columns) * cdiv(problem.m, tokens)


def _plan(problem: Matmul, kernel: cuda.Kernel, columns: int, tokens: int) -> Plan:
    def run(operands: Operands) -> list[mx.array]:
        x, m = operands.x, row_count(problem, operands.x)
        grid = (_layer_blocks(problem.at(m), columns, tokens), problem.batch)
        return kernel(operands.arrays, output_shapes(problem, x), x.dtype, (m, problem.n), grid)

    return run


_SKINNY_SOURCE = "cuda/batch_skinny.cu"


def _skinny_unsupported(problem: Matmul, backend: Backend) -> str | None:
    too_many = f"it covers M up to {MOST_TOKENS}" if problem.m > MOST_TOKENS else None
    return _unsupported(problem, backend) or too_many


def _skinny_block(problem: Matmul, params: Params) -> tuple[int, int, int]:
    """Return a block's warps, columns and bytes of shared memory."""
    warps = params["warps"] * params["wn"]
    shared = streaming.sum_bytes(params, warps if params["warps"] > 1 else 0, cdiv(problem.m, 8))
    return warps, 16 * params["tiles"] * params["wn"], shared


def _skinny_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    warps, columns, shared = _skinny_block(problem, params)
    return streaming.why_illegal(problem, params, backend, warps, cdiv(problem.n, columns), shared)


def _skinny_guesses(problem: Matmul, backend: Backend) -> Iterable[Params]:
    return streaming.first_guesses(problem, problem.batch, backend)


def _skinny_plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    warps, columns, shared = _skinny_block(problem, params)
    named = streaming.constants(problem, params, warps, cdiv(problem.m, 8))
    kernel = launching.build(problem, backend, _SKINNY_SOURCE, named, 32 * warps, shared)
    return _plan(problem, kernel, columns, MOST_TOKENS)


SKINNY = Family(
    "cuda_batch_skinny",
    frozenset({Region.GEMV, Region.SKINNY}),
    streaming.SPACE,
    _skinny_unsupported,
    _skinny_plan,
    _skinny_illegal,
    _skinny_guesses,
    sources=(_SKINNY_SOURCE,),
    operation="matmul",
    features=launching.EPILOGUES,
)


_TILED_SOURCE = "cuda/batch_tiled.cu"


def _tiled_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    reason = tiling.height_illegal(problem, params["bm"])
    return reason or tiling.tile_illegal(problem, params, backend, 1)


def _tiled_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    for bm in reversed(tiling.SPACE["bm"]):
        yield from tiling.stacked_guesses(problem, bm, backend)


def _tiled_plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    kernel = tiling.build(problem, params, backend, _TILED_SOURCE)
    return _plan(problem, kernel, params["bn"], params["bm"])


TILED = Family(
    "cuda_batch_tiled",
    frozenset({Region.SPLIT_K, Region.STEEL}),
    tiling.STACKED_SPACE,
    _unsupported,
    _tiled_plan,
    _tiled_illegal,
    _tiled_guesses,
    sources=(_TILED_SOURCE,),
    operation="matmul",
    features=launching.EPILOGUES,
)


_NN_SOURCE = "cuda/packed_nn.cu"
_COLUMNS, _DEPTH = 64, 32
_NN_SPACE = {"bm": (8, 16, 32, 64), "warps": (1, 2, 4, 8, 16), "wn": (1, 2, 4)}


def _nn_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.quantization is None or problem.layout != "nn":
        return "it serves quantized weights with transpose=False"
    # The same matrix, as a forward product reads it.
    forward = replace(problem, n=problem.k, k=problem.n, layout="nt", batch=1)
    return _size_unsupported(problem) or launching.tensor_core_unsupported(forward, backend)


def _nn_threads(params: Params) -> int:
    return 32 * params["warps"] * params["wn"]


def _nn_shared_bytes(params: Params) -> int:
    """Count the bytes in which warps that share K leave their float32 sums."""
    return 4 * params["bm"] * _COLUMNS * _nn_threads(params) // 32 if params["warps"] > 1 else 0


def _nn_blocks(problem: Matmul, params: Params) -> int:
    return _layer_blocks(problem, _COLUMNS * params["wn"], params["bm"])


def _nn_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    bm = params["bm"]
    if not min(problem.m // 4, 32) <= bm < max(2 * problem.m, 16):
        return "the tile's height does not suit M"
    if _DEPTH * params["warps"] >= max(2 * problem.k, 2 * _DEPTH):
        return "half of the warps would have no turn along K"
    if _COLUMNS * params["wn"] >= max(2 * problem.n, 2 * _COLUMNS):
        return "half of the block would lie past N"
    # Two registers of sums and half of one of x for each token, and a step's weights twice over.
    registers = 88 + 5 * bm // 2
    blocks, shared = _nn_blocks(problem, params), _nn_shared_bytes(params)
    return launching.block_illegal(backend, blocks, _nn_threads(params), registers, shared)


def _nn_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    """Yield the tallest tiles first, each with as few warps along K as fill the card."""

    def rank(params: Params) -> tuple[float, ...]:
        warps = problem.batch * _nn_blocks(problem, params) * _nn_threads(params) / 32
        fill = min(1, warps / (12 * backend.device.cores))
        return -fill * min(params["bm"], problem.m) ** 0.5, params["warps"], -params["wn"]

    points = (dict(zip(_NN_SPACE, values, strict=True)) for values in product(*_NN_SPACE.values()))
    return iter(sorted((p for p in points if not _nn_illegal(problem, p, backend)), key=rank)[:6])


def _nn_plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    named = {**params, "token_tiles": params["bm"] // 8, "columns": problem.n}
    threads, shared = _nn_threads(params), _nn_shared_bytes(params)
    kernel = launching.build(problem, backend, _NN_SOURCE, named, threads, shared)
    return _plan(problem, kernel, _COLUMNS * params["wn"], params["bm"])


PACKED_NN = Family(
    "cuda_packed_nn",
    frozenset({Region.GEMV, Region.SKINNY, Region.SPLIT_K, Region.STEEL}),
    _NN_SPACE,
    _nn_unsupported,
    _nn_plan,
    _nn_illegal,
    _nn_guesses,
    sources=(_NN_SOURCE,),
    operation="matmul",
    features=launching.EPILOGUES,
)
