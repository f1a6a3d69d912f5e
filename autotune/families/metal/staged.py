"""The design that stages panels in threadgroup memory: kernels/metal/gemm_tiled.metal.

Parameters:
    bm, bn, bk: A threadgroup's tile, and the depth of its panels.
    wm, wn: Simdgroups down and across the tile.
    pad: Bytes added to each line of a panel.
    swizzle: The base-2 logarithm of how many tiles down run before the next across.
    widen: Whether panels hold float32, so that a half type is converted once and not at each use.
    prefetch: Whether the next panels are loaded while these are multiplied.
    partitions: Into how many parts K is cut, each with its own threadgroups.

A family may leave out any of the last five.
"""

from autotune.backends.backend import Backend
from autotune.families.family import Params, Plan
from autotune.families.metal import launch, rules
from autotune.ops.formats import ITEM_BYTES
from autotune.ops.matmul.problem import Matmul
from autotune.ops.problem import cdiv

SOURCE = "metal/gemm_tiled.metal"
PAD = 16
# Enough threadgroups to give each core of the largest chip dozens; more gain nothing from a split.
_FILLING_GROUPS = 4096
_DEFAULTS = {"pad": PAD, "swizzle": 0, "widen": 0, "prefetch": 0, "partitions": 1}

# bm, bn, bk, wm, wn
Tile = tuple[int, int, int, int, int]


def point(tile: Tile, **others: int) -> Params:
    return dict(zip(("bm", "bn", "bk", "wm", "wn"), tile, strict=True)) | others


def panel_bytes(problem: Matmul, params: Params, item_bytes: int, pad: int) -> int:
    """The threadgroup memory for one panel of x and one of each part."""
    bk = params["bk"]

    def panel(outer: int, along_k: bool) -> int:
        return outer * bk * item_bytes + (outer if along_k else bk) * pad

    weight = panel(params["bn"], launch.weight_along_k(problem))
    return panel(params["bm"], launch.x_along_k(problem)) + launch.parts(problem) * weight


def panel_constants(problem: Matmul, params: Params, threads: int, pad: int) -> dict[str, int]:
    """What block_loader.h needs. A thread's run is the longest that leaves none idle."""
    bk, packing = params["bk"], problem.quantization
    dense = (4, launch.WIDEST_LOAD_BYTES // ITEM_BYTES[problem.dtype])
    packed = packing and (max(8, rules.shortest_run(packing)), min(32, packing.group_size))

    def run(outer: int, shortest: int, longest: int) -> int:
        while longest > shortest and outer * bk < longest * threads:
            longest //= 2
        return longest

    return {
        "BK": bk,
        "PAD": pad,
        "X_RUN": run(params["bm"], *dense),
        "W_RUN": run(params["bn"], *(packed or dense)),
    }


def block_constants(params: Params) -> dict[str, int]:
    """The simdgroups of a tile, and the fragments of each."""
    wm, wn = params["wm"], params["wn"]
    return {
        "WM": wm,
        "WN": wn,
        "DOWN": params["bm"] // (8 * wm),
        "ACROSS": params["bn"] // (8 * wn),
    }


def _partition_depth(problem: Matmul, params: Params) -> int:
    return cdiv(cdiv(problem.k, params["bk"]), params["partitions"]) * params["bk"]


def _staged_bytes(problem: Matmul, params: Params) -> int:
    return 4 if params["widen"] else problem.item_bytes


def _tiling(problem: Matmul, params: Params) -> launch.Tiling:
    simdgroups = params["wm"] * params["wn"]
    return launch.Tiling(
        SOURCE,
        params["bm"],
        params["bn"],
        simdgroups,
        band=1 << params["swizzle"],
        partitions=params["partitions"],
        staging_bytes=panel_bytes(problem, params, _staged_bytes(problem, params), params["pad"]),
        staged_as_float=bool(params["widen"]),
        constants={
            **block_constants(params),
            **panel_constants(problem, params, 32 * simdgroups, params["pad"]),
            "PREFETCH": bool(params["prefetch"]),
            "PARTITION_DEPTH": _partition_depth(problem, params),
        },
    )


def plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    return launch.plan(problem, _tiling(problem, {**_DEFAULTS, **params}), backend)


def scratch_bytes(problem: Matmul, params: Params) -> int:
    partitions = params.get("partitions", 1)
    return 4 * partitions * problem.batch * problem.m * problem.n if partitions > 1 else 0


def tile_objection(problem: Matmul, params: Params) -> str | None:
    """Why simdgroups cannot, or should not, divide this tile."""
    bm, bn, wm, wn = params["bm"], params["bn"], params["wm"], params["wn"]
    if bm % (8 * wm) or bn % (8 * wn):
        return "the tile does not divide into 8x8 matrices for each simdgroup"
    if rules.oversized(bm, problem.m, 8) or rules.oversized(bn, max(problem.widths), 32):
        return "half of the tile would lie outside the output"
    if rules.oversized(params["bk"], problem.k, 32):
        return "half of each panel would lie past K"
    if 1 << params.get("swizzle", 0) > cdiv(problem.m, bm):
        return "there are too few tiles down to swizzle so far"
    down, across = bm // (8 * wm), launch.parts(problem) * bn // (8 * wn)
    if down * across == 1 and bm >= 32 and bn >= 32:
        return "one matrix for each simdgroup would reuse nothing that it loads"
    threads = 32 * wm * wn
    carried = bm * params["bk"] * problem.item_bytes // 4
    carried += rules.weight_registers(problem, launch.parts(problem) * bn * params["bk"])
    # Without prefetching, a panel's registers are free again before the fragments need them.
    held = (sum if params.get("prefetch") else max)((carried // threads, 2 * (down + across)))
    return rules.register_objection(2 * down * across + held)


def objection(problem: Matmul, params: Params, backend: Backend) -> str | None:
    if reason := tile_objection(problem, params):
        return reason
    params = {**_DEFAULTS, **params}
    if params["widen"] and problem.dtype == "float32":
        return "the operands are float32 already"
    if (partitions := params["partitions"]) > 1:
        if (partitions - 1) * _partition_depth(problem, params) >= problem.k:
            return "K is too short for so many partitions"
        tiles = problem.batch * cdiv(problem.m, params["bm"]) * cdiv(problem.n, params["bn"])
        if tiles * partitions > 2 * _FILLING_GROUPS:
            return "fewer partitions already fill the chip"
    return rules.limit_objection(_tiling(problem, params), backend)


family = launch.design((SOURCE, launch.PARTIALS), plan, objection, scratch_bytes=scratch_bytes)
