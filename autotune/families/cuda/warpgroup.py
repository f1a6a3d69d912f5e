"""Searches a GEMM on Hopper's asynchronous tensor cores, which unpacks weights while they run."""

from collections.abc import Iterator
from dataclasses import replace
from math import gcd

from autotune.backends import cuda
from autotune.backends.backend import Backend
from autotune.families import legality
from autotune.families.cuda import launching, tiled, tiling
from autotune.families.family import Family, Params, Plan
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import LARGEST_EXACT_M, Region
from autotune.ops.problem import cdiv

_SOURCES = {"nt": "cuda/warpgroup.cu", "nn": "cuda/warpgroup_nn.cu"}
# Later cards replaced these instructions with others.
_HOPPER = 90
# The tensor cores' swizzle repeats at this many bytes, counted from address zero.
_ALIGNMENT = 1024
# A warp that copies waits on L1, and would leave its tensor core idle, so four do nothing else.
_COPIERS = 128
_WIDEST_PRODUCT = 128
TILES = {
    "bm": (64, 128, 256),
    "bn": (64, 128, 192, 256),
    "bk": (64, 128, 256),
    "wn": (4, 8, 12),
    "stages": (2, 3, 4, 5, 6),
}


def card_unsupported(backend: Backend) -> str | None:
    return None if cuda.capability(backend) == _HOPPER else "it needs compute capability 9.0"


def why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if reason := card_unsupported(backend):
        return reason
    if problem.m <= LARGEST_EXACT_M:
        return f"its products are 64 tokens wide, too many for M up to {LARGEST_EXACT_M}"
    return launching.tensor_core_unsupported(_as_forward(problem), backend)


def _along_n(problem: Matmul) -> bool:
    return problem.layout == "nn" and problem.quantization is not None


def _as_forward(problem: Matmul) -> Matmul:
    """Return the product that reads the same weight with `transpose=True`."""
    return replace(problem, n=problem.k, k=problem.n, layout="nt") if _along_n(problem) else problem


def shared_bytes(problem: Matmul, params: Params) -> int:
    bm, bn, bk, bits = params["bm"], params["bn"], params["bk"], launching.weight_bits(problem)
    # An odd multiple of 16 bytes puts eight rows of weights in different banks.
    if not _along_n(problem):
        return tiling.buffer_bytes(problem, params, bk * bits // 8 | 16, _ALIGNMENT)
    assert problem.quantization is not None
    stage = _ALIGNMENT * cdiv(2 * bm * bk + bk * (bn * bits // 8 | 16), _ALIGNMENT)
    return params["stages"] * stage + 8 * bk * cdiv(bn, problem.quantization.group_size)


def _threads(params: Params) -> int:
    return 32 * params["wn"] + _COPIERS


def tile_illegal(problem: Matmul, params: Params, backend: Backend, splits: int) -> str | None:
    """Say why a block cannot have this shape, however many blocks there are."""
    bm, wn = params["bm"], params["wn"]
    tiles, spare = divmod(params["bn"], 16 * wn)
    if spare or tiles > 2:
        return "each warp takes one or two tiles of 16 weight rows"
    if tiles * bm > (256 if wn <= 8 else 128):
        return "the sums would not fit in the registers"
    if _along_n(problem) and problem.quantization:
        group = problem.quantization.group_size
        if 16 * tiles > group or max(params["bn"], group) % min(params["bn"], group):
            return "a warp's columns must lie in one group, and a block's in one or in whole ones"
    if reason := tiling.depth_illegal(problem, params, splits):
        return reason
    blocks, shared = tiling.blocks(problem, params), shared_bytes(problem, params)
    return launching.block_illegal(backend, blocks, _threads(params), 0, shared)


def why_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    if params["bm"] >= max(2 * problem.m, 128):
        return "the tile's height does not suit M"
    reason = tiled.split_illegal(problem, params, backend)
    return reason or tile_illegal(problem, params, backend, params["splits"])


def pipeline_rank(params: Params) -> tuple[int, ...]:
    """Return a sort key that puts two groups of warps, four stages and steps of 128 first."""
    return params["wn"] != 8, abs(params["stages"] - 4), abs(params["bk"] - 128)


def _estimate(problem: Matmul, params: Params, backend: Backend) -> float:
    """Estimate the time as waves of blocks times a block's work, copying and unpacking included."""
    waves = cdiv(tiling.blocks(problem, params) * params["splits"], backend.device.cores)
    depth = problem.k / params["splits"] + (512 if params["splits"] == 1 else 1024)
    return waves * (params["bm"] + 64) * (params["bn"] + 32) * depth


def first_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    """Yield the tiles by estimated cost, with two groups of warps and four stages if they fit."""
    points = sorted(legality.legal_points(FAMILY, problem, backend), key=pipeline_rank)
    tiles = {(p["bm"], p["bn"], p["splits"]): p for p in reversed(points)}
    return iter(sorted(tiles.values(), key=lambda p: _estimate(problem, p, backend)))


def constants(problem: Matmul, params: Params) -> dict[str, int]:
    named = {"splits": 1, **params, "wm": 1, "wk": 1}
    named |= {"columns": problem.n} if _along_n(problem) else {}
    named |= {"threads": _threads(params), "copiers": _COPIERS}
    named["wide"] = gcd(params["bm"], _WIDEST_PRODUCT)
    # Two small blocks on a multiprocessor cover each other's waits.
    named["blocks"] = 2 if params["wn"] == 4 else 1
    return named


def plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    threads, shared = _threads(params), shared_bytes(problem, params)
    source, named = _SOURCES[problem.layout], constants(problem, params)
    kernel = launching.build(problem, backend, source, named, threads, shared)
    return tiled.split_plan(problem, params, backend, kernel)


FAMILY = Family(
    "cuda_warpgroup",
    frozenset({Region.SPLIT_K, Region.STEEL}),
    {**TILES, "splits": (1, 2, 4, 8)},
    why_unsupported,
    plan,
    why_illegal,
    first_guesses,
    tiled.scratch_bytes,
    sources=(*_SOURCES.values(), tiled.REDUCE),
    operation="matmul",
    features=launching.EPILOGUES,
)
