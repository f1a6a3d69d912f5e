"""A tiled GEMM on the M5's matrix units, dense or quantized: kernels/metal/gemm_tiled_nax.h.

Its parameters are those of `tiled_template`. Only the weights are staged.
"""

from collections.abc import Iterator

from autotune.backends.backend import Backend
from autotune.families.family import Params, Plan
from autotune.families.metal import constraints, launch, nax, tiled_template
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import LARGEST_EXACT_M, Region

SOURCE = "metal/gemm_tiled_nax.metal"
SPACE = {
    "bm": (16, 32, 64, 128),
    "bn": (32, 64, 128),
    "bk": (32, 64, 128),
    "wm": (1, 2, 4),
    "wn": (1, 2, 4),
    "swizzle": (0, 2),
    "prefetch": (0, 1),
    "partitions": (1, 2, 4, 8),
}
# MLX's own tiles for quantized weights, and those that others have found to beat them.
_FEW_ROWS = ((32, 64, 64, 2, 2), (32, 32, 64, 2, 1), (64, 64, 64, 2, 2))
_MANY_ROWS = ((64, 64, 64, 2, 2), (128, 64, 64, 4, 2), (128, 64, 64, 2, 2), (64, 32, 64, 4, 1))
# A lane then reads 16 adjacent bytes of x at a time.
_VECTOR = 8


def _why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if reason := nax.why_unsupported(backend, problem.dtype):
        return reason
    if problem.m <= LARGEST_EXACT_M:
        return f"it serves M above {LARGEST_EXACT_M}"
    return constraints.standard_unsupported(problem)


def tiling_of(problem: Matmul, params: Params) -> launch.Tiling:
    bm, bn, wm, wn = params["bm"], params["bn"], params["wm"], params["wn"]
    panel = tiled_template.weight_panel_bytes(problem, params, 2, tiled_template.PAD)
    return launch.Tiling(
        SOURCE,
        bm,
        bn,
        wm * wn,
        band=1 << params["swizzle"],
        partitions=params["partitions"],
        staging_bytes=panel,
        constants={
            **tiled_template.block_constants(params, 16, 32),
            **tiled_template.panel_constants(problem, params, 32 * wm * wn, tiled_template.PAD),
            "VECTOR": _VECTOR,
            "PREFETCH": bool(params["prefetch"]),
            "PARTITION_DEPTH": tiled_template.partition_depth(problem, params),
        },
    )


def _plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    return launch.plan(problem, tiling_of(problem, params), backend)


def why_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    bm, bn, wm, wn = params["bm"], params["bn"], params["wm"], params["wn"]
    if bm % (16 * wm) or bn % (32 * wn):
        return "the tile does not divide into 16x32 products for each simdgroup"
    down, across = bm // (16 * wm), launch.parts(problem) * bn // (32 * wn)
    carried = constraints.weight_registers(problem, launch.parts(problem) * bn * params["bk"])
    # Without prefetching, a panel's registers are free again before the fragments need them.
    held = (sum if params["prefetch"] else max)((carried // (32 * wm * wn), 4 * down + 8 * across))
    return (
        tiled_template.waste_illegal(problem, params, 16)
        or constraints.register_illegal(16 * down * across + held)
        or constraints.limit_illegal(tiling_of(problem, params), backend)
    )


def _first_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    tiles = _FEW_ROWS if problem.m <= 64 else _MANY_ROWS
    for tile in tiles:
        yield tiled_template.point(tile, swizzle=0, prefetch=0, partitions=1)
    yield tiled_template.point(tiles[0], swizzle=0, prefetch=1, partitions=4)


_family = launch.template(
    (SOURCE, launch.PARTIALS), _plan, why_illegal, scratch_bytes=tiled_template.scratch_bytes
)
FAMILY = _family(
    "metal_nax_gemm",
    frozenset({Region.STEEL, Region.SPLIT_K}),
    SPACE,
    _why_unsupported,
    first_guesses=_first_guesses,
)
