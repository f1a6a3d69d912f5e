"""Searches kernels/metal/gemm_tiled.h, a GEMM that stages panels in threadgroup memory.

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

from collections.abc import Iterator

from autotune.backends.backend import Backend
from autotune.families.family import Params
from autotune.families.metal import constraints, launch
from autotune.ops.formats import ITEM_BYTES
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region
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
    """Count the threadgroup bytes for one panel of each weight."""
    along_k = launch.weight_along_k(problem)
    panel = _one_panel_bytes(params["bn"], params["bk"], along_k, item_bytes, pad)
    return launch.parts(problem) * panel


def panel_bytes(problem: Matmul, params: Params, item_bytes: int, pad: int) -> int:
    """Count the threadgroup bytes for one panel of x and of each weight."""
    x = _one_panel_bytes(params["bm"], params["bk"], launch.x_along_k(problem), item_bytes, pad)
    return x + weight_panel_bytes(problem, params, item_bytes, pad)


def panel_constants(problem: Matmul, params: Params, threads: int, pad: int) -> dict[str, int]:
    """Return block_loader.h's constants. A thread's run is the longest that leaves none idle."""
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
    """Divide a tile among simdgroups, and each one's share into products of `rows` by `columns`."""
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


def waste_illegal(problem: Matmul, params: Params, least_rows: int) -> str | None:
    """Say why a tile, or its partitions, do not suit the problem's size and format."""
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
        tiles = problem.batch * cdiv(problem.m, bm) * cdiv(problem.n, bn)
        if tiles * partitions > 2 * _FILLING_GROUPS:
            return "fewer partitions already fill the chip"
    return None


def tile_illegal(problem: Matmul, params: Params) -> str | None:
    """Say why simdgroups cannot, or should not, divide this tile."""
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


_family = launch.template(tiling_of, why_illegal, SOURCE, launch.PARTIALS)


_DENSE_SPACE = {
    "bm": (8, 16, 32, 48, 64, 128),
    "bn": (32, 48, 64, 128),
    "bk": (8, 16, 24, 32, 64),
    "wm": (1, 2, 4),
    "wn": (1, 2, 4),
    "pad": (0, PAD),
    "swizzle": (0, 2),
    "widen": (0, 1),
    "prefetch": (0, 1),
}
# Tiles that MLX picks, those that metal-flash-attention picks on M1 and M2, and two for few rows.
_DENSE_TILES = (
    (64, 64, 16, 2, 2),
    (48, 48, 24, 2, 2),
    (64, 32, 32, 2, 2),
    (64, 64, 16, 1, 2),
    (32, 32, 32, 2, 2),
    (16, 32, 32, 1, 2),
    (8, 32, 32, 1, 2),
)


def _dense_unsupported(problem: Matmul, backend: Backend) -> str | None:
    return constraints.dense_unsupported(problem)


def _dense_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    # M1 and M2 emulate bfloat16, so converting it once for each panel may pay.
    widen = int(problem.dtype == "bfloat16")
    swizzle = 2 if problem.m >= 512 else 0
    for tile in _DENSE_TILES:
        if 8 * tile[0] >= min(problem.m, 256):
            yield point(tile, pad=PAD, swizzle=swizzle, widen=0, prefetch=1)
    yield point(_DENSE_TILES[0], pad=PAD, swizzle=0, widen=widen, prefetch=0)


DENSE = _family("metal_gemm", {Region.STEEL}, _DENSE_SPACE, _dense_unsupported, _dense_guesses)


_QUANTIZED_SPACE = {
    "bm": (8, 16, 32, 64, 128),
    "bn": (16, 32, 64, 128),
    "bk": (32, 64, 128),
    "wm": (1, 2, 4),
    "wn": (1, 2, 4),
    "swizzle": (0, 2),
    "widen": (0, 1),
    "prefetch": (0, 1),
    "partitions": (1, 2, 4, 8),
}
# The 8- and 16-row tiles waste less than stock's 32 rows just past a multiple of 32.
_FEW_ROWS = ((16, 32, 64, 1, 2), (8, 64, 32, 1, 2), (32, 32, 32, 2, 2))
_MANY_ROWS = ((64, 64, 32, 2, 2), (128, 32, 64, 4, 1), (64, 32, 32, 2, 2))


def _quantized_unsupported(problem: Matmul, backend: Backend) -> str | None:
    vector = "it serves M above 1" if problem.m == 1 else None
    return constraints.quantized_unsupported(problem) or vector


def _quantized_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    # M1 and M2 emulate bfloat16, and a widened panel is never rounded to it.
    widenings = (1, 0) if problem.dtype == "bfloat16" else (0,)
    tiles = _FEW_ROWS if problem.m <= 64 else _MANY_ROWS
    for widen in widenings:
        for tile in tiles:
            yield point(tile, swizzle=0, widen=widen, prefetch=1, partitions=1)
    yield point(tiles[0], swizzle=0, widen=0, prefetch=1, partitions=4)


QUANTIZED = _family(
    "metal_quantized_gemm",
    {Region.STEEL, Region.SPLIT_K},
    _QUANTIZED_SPACE,
    _quantized_unsupported,
    _quantized_guesses,
)


_SPLIT_K_SPACE = {
    "bm": (8, 16, 32, 64),
    "bn": (16, 32, 64),
    "bk": (16, 32, 64),
    "wm": (1, 2),
    "wn": (1, 2, 4),
    "prefetch": (0, 1),
    "partitions": (2, 4, 8, 16, 32, 64),
}
# A core hides the memory's latency only with several threadgroups at hand.
_GROUPS_PER_CORE = 8
_ASSUMED_CORES = 16


def _split_k_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.k <= min(_SPLIT_K_SPACE["bk"]):
        return "K is too short to split"
    return constraints.dense_unsupported(problem)


def _split_k_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    wanted = _GROUPS_PER_CORE * (backend.device.cores or _ASSUMED_CORES)
    bm = next((size for size in (8, 16) if problem.m <= size), 32)
    for tile in ((bm, 32, 32, 1, 2), (bm, 16, 16, 1, 2), (2 * bm, 64, 16, 2, 2)):
        tiles = problem.batch * cdiv(problem.m, tile[0]) * cdiv(problem.n, tile[1])
        useful = min(cdiv(wanted, tiles), problem.k // (4 * tile[2]))
        partitions = max((n for n in _SPLIT_K_SPACE["partitions"] if n <= useful), default=2)
        yield point(tile, prefetch=1, partitions=partitions)


SPLIT_K = _family(
    "metal_split_k",
    {Region.SPLIT_K, Region.SKINNY},
    _SPLIT_K_SPACE,
    _split_k_unsupported,
    _split_k_guesses,
)
