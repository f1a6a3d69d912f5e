"""Sizes, judges and guesses the tiles of staging.cuh and tiled.cuh, which several families use."""

from collections.abc import Iterator
from itertools import islice, product

from autotune.backends import cuda
from autotune.backends.backend import Backend
from autotune.families.cuda import launching
from autotune.families.family import Params
from autotune.ops.matmul.problem import Matmul
from autotune.ops.problem import cdiv

SOURCE = "cuda/tiled.cu"
SPACE = {
    "bm": (8, 16, 32, 64, 128),
    "bn": (16, 32, 64, 128, 256),
    "bk": (64, 128, 256, 512, 1024),
    "wm": (1, 2),
    "wn": (1, 2, 4, 8),
    "wk": (1, 2, 4, 8),
    "stages": (2, 3, 4, 6),
}
# A stack of weights fills the card by itself, so that few warps need to share K.
STACKED_SPACE = {
    **SPACE,
    "bn": (32, 64, 128, 256),
    "bk": (64, 128, 256, 512),
    "wk": (1, 2),
    "stages": (2, 3, 4),
}


def threads(params: Params) -> int:
    return 32 * params["wm"] * params["wn"] * params["wk"]


def blocks(problem: Matmul, params: Params) -> int:
    return launching.tile_count(problem, params["bn"]) * cdiv(problem.m, params["bm"])


def buffer_bytes(problem: Matmul, params: Params, weight_pitch: int, alignment: int = 128) -> int:
    """Count the bytes of the stages and the ring of scales, as staging.cuh lays them out."""
    bm, bn, bk, stages = (params[name] for name in ("bm", "bn", "bk", "stages"))
    total = stages * alignment * cdiv(2 * bm * bk + bn * weight_pitch, alignment)
    if packing := problem.quantization:
        arrays, item = (2, 2) if packing.affine else (1, 1)
        step = cdiv(bk, packing.group_size) * item
        span = cdiv(16, step)
        total += (cdiv(stages - 1, span) + 1) * arrays * bn * span * step
    return total


def shared_bytes(problem: Matmul, params: Params) -> int:
    """Count the bytes of the buffers, or of the sums of warps that share K, which reuse them."""
    buffers = buffer_bytes(problem, params, params["bk"] * launching.weight_bits(problem) // 8)
    return max(buffers, 4 * params["bm"] * params["bn"] * params["wk"] if params["wk"] > 1 else 0)


def depth_illegal(problem: Matmul, params: Params, splits: int) -> str | None:
    bk = params["bk"]
    if problem.quantization and problem.layout == "nt" and bk < problem.quantization.group_size:
        return "a step must hold whole groups"
    steps = cdiv(problem.k, bk)
    each = cdiv(steps, splits)
    if each * (splits - 1) >= steps or params["stages"] > each + 1 or bk >= max(2 * problem.k, 256):
        return "K is too shallow to fill every part and stage"
    return None


def height_illegal(problem: Matmul, bm: int) -> str | None:
    if not min(problem.m // 4, 32) <= bm < max(2 * problem.m, 16) or bm < min(problem.m, 16):
        return "the tile's height does not suit M"
    return None


def tile_illegal(problem: Matmul, params: Params, backend: Backend, splits: int) -> str | None:
    """Say why a block cannot, or should not, have this shape, however many blocks there are."""
    bm, bn, bk, wm, wn, wk = (params[name] for name in ("bm", "bn", "bk", "wm", "wn", "wk"))
    rows, tokens, chunks = bn // wn, bm // wm, bk // (4 * launching.run_length(problem))
    if not 16 <= rows <= 64 or (wm > 1 and tokens < 32):
        return "a warp needs 16 to 64 weight rows, and enough tokens to repay unpacking them"
    if not wk <= chunks <= 4 * wk:
        return "a step must give each warp 1 to 4 chunks"
    if not 128 <= threads(params) <= 512:
        return "a block needs a warp for each of the four schedulers, and at most 16"
    if reason := depth_illegal(problem, params, splits):
        return reason
    if bn < 32 <= min(bm, problem.n):
        return "so narrow a tile would read x too often"
    registers = 44 + rows * tokens // 32 + rows // 8 * (launching.run_registers(problem) + 4)
    return launching.block_illegal(
        backend, blocks(problem, params), threads(params), registers, shared_bytes(problem, params)
    )


def why_illegal(problem: Matmul, params: Params, backend: Backend, splits: int) -> str | None:
    if params["bn"] > 32 and 4 * splits * blocks(problem, params) < backend.device.cores:
        return "three multiprocessors in four would be idle"
    reason = height_illegal(problem, params["bm"])
    return reason or tile_illegal(problem, params, backend, splits)


def first_guesses(problem: Matmul, backend: Backend, splits: int) -> Iterator[dict[str, int]]:
    """Yield tiles that fill the card, squarest and largest first, with long steps along K."""
    bm = min(max(8, 1 << (problem.m - 1).bit_length()), 128)
    # Few tokens are bound by memory, where many small blocks balance better than few large.
    widths = (128, 64, 32, 16) if bm > 16 else (64, 32, 16)
    tiles = [(m, n) for n in widths for m in (bm, bm // 2, bm // 4) if m >= 8]
    tiles.sort(key=lambda tile: -tile[0] * tile[1] / (tile[0] + tile[1]))
    wanted = 0.8 * backend.device.cores / splits
    filling = [t for t in tiles if blocks(problem, {"bm": t[0], "bn": t[1]}) >= wanted]
    for m, n in filling + tiles[::-1]:
        for warps in (8, 4):
            wn = max(1, min(n // (64 if m <= 16 else 32), warps))
            wm = 2 if m == 128 and warps > wn else 1
            tile = {"bm": m, "bn": n, "wm": wm, "wn": wn, "wk": warps // (wn * wm)}
            # Each step costs a barrier, so take the longest that lets eight warps be resident.
            room = backend.limits.shared_bytes * warps // 8
            depths = product((3, 2) if m <= 16 else (2,), reversed(SPACE["bk"]))
            points = ({**tile, "bk": bk, "stages": stages} for stages, bk in depths)
            fitting = (p for p in points if shared_bytes(problem, p) <= room)
            yield from islice(
                (p for p in fitting if not why_illegal(problem, p, backend, splits)), 1
            )


def stacked_guesses(problem: Matmul, bm: int, backend: Backend) -> Iterator[dict[str, int]]:
    """Yield tiles of one height for stacked weights, whose many blocks need not share K."""
    for bn, wn, stages in ((128, 4, 3), (128, 4, 2), (64, 4, 3), (128, 8, 3), (64, 4, 2)):
        tile = {"bm": bm, "bn": bn, "wm": 2 if bm == 128 else 1, "wn": wn, "wk": 1}
        points = ({**tile, "bk": bk, "stages": stages} for bk in (256, 128, 64)[bm > 16 :])
        yield from islice((p for p in points if not tile_illegal(problem, p, backend, 1)), 1)


def constants(params: Params) -> dict[str, int]:
    return {"splits": 1, "threads": threads(params), "copiers": threads(params), **params}


def build(problem: Matmul, params: Params, backend: Backend, source: str = SOURCE) -> cuda.Kernel:
    shared = shared_bytes(problem, params)
    return launching.build(problem, backend, source, constants(params), threads(params), shared)
