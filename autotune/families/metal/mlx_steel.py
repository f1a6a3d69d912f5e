"""MLX's own steel templates at tiles that MLX would not pick, with our epilogue."""

from collections.abc import Iterator

from autotune.backends.backend import Backend
from autotune.families.family import Params, Plan
from autotune.families.metal import constraints, launch, steel_headers, tiled_template
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region

SOURCE = "metal/gemm_steel.metal"
SPACE = {
    "bm": (8, 16, 32, 64, 128),
    "bn": (16, 32, 64, 128),
    "bk": (8, 16, 32, 64),
    "wm": (1, 2, 4),
    "wn": (1, 2, 4),
    "pad": (0, tiled_template.PAD),
    "swizzle": (0, 1, 2, 3),
}
# Every tile in MLX's own table, of which it tries one, and two larger.
_TILES = (
    (64, 64, 16, 2, 2),
    (64, 64, 16, 1, 2),
    (64, 32, 32, 2, 2),
    (32, 64, 16, 1, 2),
    (64, 64, 32, 2, 2),
    (128, 64, 16, 4, 2),
)


def _why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.gated:
        return (
            f"it multiplies one weight for each tile, and {problem.epilogue.activation} needs two"
        )
    return constraints.dense_unsupported(problem) or steel_headers.why_unsupported()


def _tiling(problem: Matmul, params: Params) -> launch.Tiling:
    return launch.Tiling(
        SOURCE,
        params["bm"],
        params["bn"],
        params["wm"] * params["wn"],
        band=1 << params["swizzle"],
        staging_bytes=tiled_template.panel_bytes(
            problem, params, problem.item_bytes, params["pad"]
        ),
        constants={
            **tiled_template.block_constants(params),
            "BK": params["bk"],
            "PAD": params["pad"],
        },
        borrowed=steel_headers.text(),
    )


def _plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    return launch.plan(problem, _tiling(problem, params), backend)


def _why_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    bk, threads = params["bk"], 32 * params["wm"] * params["wn"]
    panels = (
        (params["bm"], launch.x_along_k(problem)),
        (params["bn"], launch.weight_along_k(problem)),
    )
    for outer, along_k in panels:
        lines = outer if along_k else bk
        if not lines <= threads <= outer * bk:
            return "MLX's loader needs each thread to read one part of one line of a panel"
    return tiled_template.tile_illegal(problem, params) or constraints.limit_illegal(
        _tiling(problem, params), backend
    )


def _first_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    for tile in _TILES:
        yield tiled_template.point(
            tile, pad=tiled_template.PAD, swizzle=2 if problem.m >= 512 else 0
        )


_family = launch.template((SOURCE,), _plan, _why_illegal)
FAMILY = _family(
    "metal_mlx_steel",
    frozenset({Region.STEEL}),
    SPACE,
    _why_unsupported,
    first_guesses=_first_guesses,
)
