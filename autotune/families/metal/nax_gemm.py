"""Searches two GEMMs on the M5's matrix units, for dense and quantized weights.

The tiled one has the parameters of `tiled_gemm`, and stages only the weights. The direct one has
those of `direct_gemm`, but a simdgroup takes 4 times `vector` steps of K.
"""

from collections.abc import Iterator

from autotune.backends import metal
from autotune.backends.backend import Backend
from autotune.families.family import Params
from autotune.families.metal import constraints, direct_gemm, launch, nax, tiled_gemm
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import LARGEST_EXACT_M, Region
from autotune.ops.problem import cdiv

SOURCE = "metal/gemm_tiled_nax.metal"
SPACE = {
    "bm": (16, 32, 64, 128),
    "bn": (32, 64, 128),
    "bk": (32, 48, 64, 128, 256),
    "wm": (1, 2, 4),
    "wn": (1, 2, 4),
    "swizzle": (0, 2),
    "prefetch": (0, 1),
    "partitions": (1, 2, 4, 8),
}
# MLX's own tiles for quantized weights, and those that others have found to beat them.
_FEW_ROWS = ((32, 64, 64, 2, 2), (32, 32, 64, 2, 1), (64, 64, 64, 2, 2))
_MANY_ROWS = ((64, 64, 64, 2, 2), (128, 64, 64, 4, 2), (128, 64, 64, 2, 2), (64, 32, 64, 4, 1))


def _why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if reason := nax.why_unsupported(backend, problem.dtype):
        return reason
    if problem.m <= LARGEST_EXACT_M:
        return f"it serves M above {LARGEST_EXACT_M}"
    return constraints.standard_unsupported(problem)


def tiling_of(problem: Matmul, params: Params) -> launch.Tiling:
    bm, bn, wm, wn = params["bm"], params["bn"], params["wm"], params["wn"]
    padded = tiled_gemm.weight_panel_bytes(problem, params, 2, tiled_gemm.PAD)
    # The largest panels fill threadgroup memory exactly, so they go without padding.
    pad = tiled_gemm.PAD if padded <= metal.SHARED_BYTES else 0
    return launch.Tiling(
        SOURCE,
        bm,
        bn,
        wm * wn,
        band=1 << params["swizzle"],
        partitions=params["partitions"],
        staging_bytes=tiled_gemm.weight_panel_bytes(problem, params, 2, pad),
        constants={
            **tiled_gemm.block_constants(params, 16, 32),
            **tiled_gemm.panel_constants(problem, params, 32 * wm * wn, pad),
            # A lane reads 16 adjacent bytes of x at a time, where a panel is whole steps of that.
            "VECTOR": 4 if params["bk"] % 32 else 8,
            "PREFETCH": bool(params["prefetch"]),
            "PARTITION_DEPTH": tiled_gemm.partition_depth(problem, params),
        },
    )


def why_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    bm, bn, wm, wn = params["bm"], params["bn"], params["wm"], params["wn"]
    if bm % (16 * wm) or bn % (32 * wn):
        return "the tile does not divide into 16x32 products for each simdgroup"
    if problem.quantization and params["bk"] % 32:
        return "a panel must hold whole runs of 32 codes"
    down, across = bm // (16 * wm), launch.parts(problem) * bn // (32 * wn)
    carried = constraints.weight_registers(problem, launch.parts(problem) * bn * params["bk"])
    # Without prefetching, a panel's registers are free again before the fragments need them.
    held = (sum if params["prefetch"] else max)((carried // (32 * wm * wn), 4 * down + 8 * across))
    return (
        tiled_gemm.waste_illegal(problem, params, 16)
        or constraints.register_illegal(16 * down * across + held)
        or constraints.limit_illegal(tiling_of(problem, params), backend)
    )


def _first_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    tiles = _FEW_ROWS if problem.m <= 64 else _MANY_ROWS
    for tile in tiles:
        yield tiled_gemm.point(tile, swizzle=0, prefetch=0, partitions=1)
    yield tiled_gemm.point(tiles[0], swizzle=0, prefetch=1, partitions=4)


_family = launch.template(tiling_of, why_illegal, SOURCE, launch.PARTIALS)
TILED = _family(
    "metal_nax_gemm", {Region.STEEL, Region.SPLIT_K}, SPACE, _why_unsupported, _first_guesses
)


_DIRECT_SOURCE, _NARROW_SOURCE = "metal/gemm_direct_nax.metal", "metal/gemm_narrow_nax.metal"
_DIRECT_SPACE = {
    "bm": (16, 32, 64),
    "bn": (16, 32, 64),
    "vector": (4, 8, 16, 32),
    "simdgroups": (1, 2, 4, 8, 16),
    "split": (1, 2, 4, 8),
}


def _direct_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if reason := nax.why_unsupported(backend, problem.dtype):
        return reason
    if problem.m == 1:
        return "it serves M above 1"
    packing = problem.quantization
    if problem.gated and packing and constraints.shortest_run(packing) == 32:
        return f"two weights of {packing.bits} bits would not fit in a lane's registers"
    reason = constraints.standard_unsupported(problem)
    return reason or constraints.packed_along_k_unsupported(problem)


def _direct_tiling(problem: Matmul, params: Params) -> launch.Tiling:
    if params["bn"] == 16:
        return direct_gemm.tiling_of(problem, params, _NARROW_SOURCE, (16, 16))
    return direct_gemm.tiling_of(problem, params, _DIRECT_SOURCE, (16, 32))


def _direct_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    vector = params["vector"]
    down, fragments = params["bm"] // 16, launch.parts(problem) * params["bn"] // 16
    registers = (
        16 * down * cdiv(fragments, 2)
        + down * vector
        + constraints.weight_registers(problem, 2 * fragments * vector)
        + (2 * fragments if problem.quantization else 0)
    )
    return (
        direct_gemm.waste_illegal(problem, params, (16, 32), 4 * vector)
        or constraints.register_illegal(registers)
        or constraints.limit_illegal(_direct_tiling(problem, params), backend)
    )


def _direct_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    # MLX gives each simdgroup 32x32, and splits K four ways when there are few rows.
    packing = problem.quantization
    vector = max(16, constraints.shortest_run(packing)) if packing else 4 if problem.gated else 8
    for bm in (32, 16):
        for simdgroups, split in ((4, 4), (8, 8)) if problem.m <= 64 else ((8, 1), (4, 1)):
            yield direct_gemm.point(bm, 32, vector, simdgroups, split)
    if problem.m <= LARGEST_EXACT_M:
        yield direct_gemm.point(16, 16, vector, 8, 8)


_direct_family = launch.template(_direct_tiling, _direct_illegal, _DIRECT_SOURCE, _NARROW_SOURCE)
DIRECT = _direct_family(
    "metal_nax_gemm_direct",
    {Region.SKINNY, Region.SPLIT_K, Region.STEEL},
    _DIRECT_SPACE,
    _direct_unsupported,
    _direct_guesses,
)
