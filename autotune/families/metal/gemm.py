"""A dense tiled GEMM on simdgroup matrices, for all four layouts."""

from collections.abc import Iterator

from autotune.backends.backend import Backend
from autotune.families.family import Params
from autotune.families.metal import constraints, tiled_template
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region

SPACE = {
    "bm": (8, 16, 32, 48, 64, 128),
    "bn": (32, 48, 64, 128),
    "bk": (8, 16, 24, 32, 64),
    "wm": (1, 2, 4),
    "wn": (1, 2, 4),
    "pad": (0, tiled_template.PAD),
    "swizzle": (0, 2),
    "widen": (0, 1),
    "prefetch": (0, 1),
}
# Tiles that MLX picks, those that metal-flash-attention picks on M1 and M2, and two for few rows.
TILES = (
    (64, 64, 16, 2, 2),
    (48, 48, 24, 2, 2),
    (64, 32, 32, 2, 2),
    (64, 64, 16, 1, 2),
    (32, 32, 32, 2, 2),
    (16, 32, 32, 1, 2),
    (8, 32, 32, 1, 2),
)


def _why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    return constraints.dense_unsupported(problem)


def _first_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    # M1 and M2 emulate bfloat16, so converting it once for each panel may pay.
    widen = int(problem.dtype == "bfloat16")
    swizzle = 2 if problem.m >= 512 else 0
    for tile in TILES:
        if 8 * tile[0] >= min(problem.m, 256):
            yield tiled_template.point(
                tile, pad=tiled_template.PAD, swizzle=swizzle, widen=0, prefetch=1
            )
    yield tiled_template.point(TILES[0], pad=tiled_template.PAD, swizzle=0, widen=widen, prefetch=0)


FAMILY = tiled_template.family(
    "metal_gemm", frozenset({Region.STEEL}), SPACE, _why_unsupported, first_guesses=_first_guesses
)
