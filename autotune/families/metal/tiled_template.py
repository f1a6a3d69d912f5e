"""A tiled GEMM that stages panels in threadgroup memory: kernels/metal/gemm_tiled.h.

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
from autotune.families.metal import constraints, launch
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


def _one_panel_bytes(outer: int, bk: int, along_k: bool, item_bytes: int, pad: int) -> int:
    return outer * bk * item_bytes + (outer if along_k else bk) * pad


def weight_panel_bytes(problem: Matmul, params: Params, item_bytes: int, pad: int) -> int:
    """The threadgroup memory for one panel of each part."""
    along_k = launch.weight_along_k(problem)
    panel = _one_panel_bytes(params["bn"], params["bk"], along_k, item_bytes, pad)
    return launch.parts(problem) * panel


def panel_bytes(problem: Matmul, params: Params, item_bytes: int, pad: int) -> int:
    """The same, with a panel of x."""
    x = _one_panel_bytes(params["bm"], params["bk"], launch.x_along_k(problem), item_bytes, pad)
    return x + weight_panel_bytes(problem, params, item_bytes, pad)


def panel_constants(problem: Matmul, params: Params, threads: int, pad: int) -> dict[str, int]:
    """What block_loader.h needs. A thread's run is the longest that leaves none idle."""
    bk, packing = params["bk"], problem.quantization
    dense = (4, launch.WIDEST_LOAD_BYTES // ITEM_BYTES[problem.dtype])
    span = bk if launch.weight_along_k(problem) else params["bn"]
    packed = packing and (
        max(8, constraints.shortest_run(packing)),
        min(32, packing.group_size, span),
    )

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


def block_constants(params: Params, rows: int = 8, columns: int = 8) -> dict[str, int]:
    """The simdgroups of a tile, and the matrix products of `rows` by `columns` in each."""
    wm, wn = params["wm"], params["wn"]
    return {
        "WM": wm,
        "WN": wn,
        "DOWN": params["bm"] // (rows * wm),
        "ACROSS": params["bn"] // (columns * wn),
    }


def partition_depth(problem: Matmul, params: Params) -> int:
    return cdiv(cdiv(problem.k, params["bk"]), params["partitions"]) * params["bk"]


def _staged_bytes(problem: Matmul, params: Params) -> int:
    return 4 if params["widen"] else problem.item_bytes


def tiling_of(problem: Matmul, params: Params) -> launch.Tiling:
    params = {**_DEFAULTS, **params}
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
            "PARTITION_DEPTH": partition_depth(problem, params),
        },
    )


def plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    return launch.plan(problem, tiling_of(problem, params), backend)


def scratch_bytes(problem: Matmul, params: Params) -> int:
    partitions = params.get("partitions", 1)
    return 4 * partitions * problem.batch * problem.m * problem.n if partitions > 1 else 0


def waste_illegal(problem: Matmul, params: Params, least_rows: int) -> str | None:
    """Why a tile, or its partitions, do not suit the problem's size and format."""
    bm, bn, packing = params["bm"], params["bn"], problem.quantization
    if packing and problem.layout == "nn" and bn % constraints.shortest_run(packing):
        return f"{bn} codes of {packing.bits} bits are not whole words"
    too_tall = constraints.oversized(bm, problem.m, least_rows)
    if too_tall or constraints.oversized(bn, max(problem.widths), 32):
        return "half of the tile would lie outside the output"
    if constraints.oversized(params["bk"], problem.k, 32):
        return "half of each panel would lie past K"
    if 1 << params.get("swizzle", 0) > cdiv(problem.m, bm):
        return "there are too few tiles down to swizzle so far"
    if (partitions := params.get("partitions", 1)) > 1:
        if (partitions - 1) * partition_depth(problem, params) >= problem.k:
            return "K is too short for so many partitions"
        if (
            problem.batch * cdiv(problem.m, bm) * cdiv(problem.n, bn) * partitions
            > 2 * _FILLING_GROUPS
        ):
            return "fewer partitions already fill the chip"
    return None


def tile_illegal(problem: Matmul, params: Params) -> str | None:
    """Why simdgroups cannot, or should not, divide this tile."""
    bm, bn, wm, wn = params["bm"], params["bn"], params["wm"], params["wn"]
    if bm % (8 * wm) or bn % (8 * wn):
        return "the tile does not divide into 8x8 matrices for each simdgroup"
    if reason := waste_illegal(problem, params, 8):
        return reason
    down, across = bm // (8 * wm), launch.parts(problem) * bn // (8 * wn)
    if down * across == 1 and bm >= 32 and bn >= 32:
        return "one matrix for each simdgroup would reuse nothing that it loads"
    threads = 32 * wm * wn
    carried = bm * params["bk"] * problem.item_bytes // 4
    carried += constraints.weight_registers(problem, launch.parts(problem) * bn * params["bk"])
    # Without prefetching, a panel's registers are free again before the fragments need them.
    held = (sum if params.get("prefetch") else max)((carried // threads, 2 * (down + across)))
    return constraints.register_illegal(2 * down * across + held)


def why_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    if reason := tile_illegal(problem, params):
        return reason
    params = {**_DEFAULTS, **params}
    if params["widen"] and problem.dtype == "float32":
        return "the operands are float32 already"
    return constraints.limit_illegal(tiling_of(problem, params), backend)


family = launch.template((SOURCE, launch.PARTIALS), plan, why_illegal, scratch_bytes=scratch_bytes)
