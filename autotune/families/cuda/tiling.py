"""The rules of tiled.cu, which the tiled and split-K families both launch."""

from collections.abc import Iterator
from itertools import islice, product

from autotune.backends import cuda
from autotune.backends.backend import Backend
from autotune.families.cuda import launching
from autotune.families.family import Params
from autotune.problem import Problem, cdiv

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


def threads(params: Params) -> int:
    return 32 * params["wm"] * params["wn"] * params["wk"]


def blocks(problem: Problem, params: Params) -> int:
    return launching.tile_count(problem, params["bn"]) * cdiv(problem.m, params["bm"])


def shared_bytes(problem: Problem, params: Params) -> int:
    """The stages, or the sums of the warps that share K, which reuse them."""
    bm, bn, bk = params["bm"], params["bn"], params["bk"]
    panels = [2 * bm * bk, bn * bk * launching.weight_bits(problem) // 8]
    if packing := problem.quantization:
        groups = bn * cdiv(bk, packing.group_size)
        panels += [2 * groups] * 2 if packing.affine else [groups]
    stages = params["stages"] * sum(128 * cdiv(size, 128) for size in panels)
    return max(stages, 4 * bm * bn * params["wk"] if params["wk"] > 1 else 0)


def objection(problem: Problem, params: Params, backend: Backend, splits: int) -> str | None:
    bm, bn, bk, wm, wn, wk = (params[name] for name in ("bm", "bn", "bk", "wm", "wn", "wk"))
    if not min(problem.m // 4, 32) <= bm < max(2 * problem.m, 16) or bm < min(problem.m, 16):
        return "the tile's height does not suit M"
    rows, tokens, chunks = bn // wn, bm // wm, bk // (4 * launching.run_length(problem))
    if not 16 <= rows <= 64 or (wm > 1 and tokens < 32):
        return "a warp needs 16 to 64 weight rows, and enough tokens to repay unpacking them"
    if not wk <= chunks <= 4 * wk or (
        problem.quantization and bk < problem.quantization.group_size
    ):
        return "a step must give each warp 1 to 4 chunks, and hold whole groups"
    if not 128 <= threads(params) <= 512:
        return "a block needs a warp for each of the four schedulers, and at most 16"
    steps = cdiv(problem.k, bk)
    each = cdiv(steps, splits)
    if each * (splits - 1) >= steps or params["stages"] > each + 1 or bk >= max(2 * problem.k, 256):
        return "K is too shallow to fill every part and stage"
    if bn > 32 and 4 * splits * blocks(problem, params) < backend.device.cores:
        return "three multiprocessors in four would be idle"
    if bn < 32 <= min(bm, problem.n):
        return "so narrow a tile would read x too often"
    registers = 44 + rows * tokens // 32 + rows // 8 * (launching.run_registers(problem) + 4)
    return launching.block_objection(
        backend, blocks(problem, params), threads(params), registers, shared_bytes(problem, params)
    )


def seeds(problem: Problem, backend: Backend, splits: int) -> Iterator[dict[str, int]]:
    """The tiles that fill the card, squarest and largest first, with long steps along K."""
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
            yield from islice((p for p in fitting if not objection(problem, p, backend, splits)), 1)


def build(problem: Problem, params: Params, backend: Backend) -> cuda.Kernel:
    named = {"splits": 1, **params}
    shared = shared_bytes(problem, params)
    return launching.build(problem, backend, SOURCE, named, threads(params), shared)
