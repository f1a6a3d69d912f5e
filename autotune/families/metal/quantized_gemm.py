"""A tiled GEMM that unpacks quantized weights into threadgroup memory, in every format."""

from collections.abc import Iterator

from autotune.backends.backend import Backend
from autotune.families.family import Params
from autotune.families.metal import constraints, tiled_template
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region

SPACE = {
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


def _why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    return constraints.quantized_unsupported(problem) or (
        "it serves M above 1" if problem.m == 1 else None
    )


def _first_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    # M1 and M2 emulate bfloat16, and a widened panel is never rounded to it.
    widenings = (1, 0) if problem.dtype == "bfloat16" else (0,)
    tiles = _FEW_ROWS if problem.m <= 64 else _MANY_ROWS
    for widen in widenings:
        for tile in tiles:
            yield tiled_template.point(tile, swizzle=0, widen=widen, prefetch=1, partitions=1)
    yield tiled_template.point(tiles[0], swizzle=0, widen=0, prefetch=1, partitions=4)


FAMILY = tiled_template.family(
    "metal_quantized_gemm",
    frozenset({Region.STEEL, Region.SPLIT_K}),
    SPACE,
    _why_unsupported,
    first_guesses=_first_guesses,
)
