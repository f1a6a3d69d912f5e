"""A dense GEMM with K cut into partitions, whose float32 sums a second launch adds in order."""

from collections.abc import Iterator

from autotune.backends.backend import Backend
from autotune.families.family import Params
from autotune.families.metal import constraints, tiled_template
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region
from autotune.ops.problem import cdiv

SPACE = {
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


def _why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.k <= min(SPACE["bk"]):
        return "K is too short to split"
    return constraints.dense_unsupported(problem)


def _first_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    wanted = _GROUPS_PER_CORE * (backend.device.cores or _ASSUMED_CORES)
    bm = next((size for size in (8, 16) if problem.m <= size), 32)
    for tile in ((bm, 32, 32, 1, 2), (bm, 16, 16, 1, 2), (2 * bm, 64, 16, 2, 2)):
        tiles = problem.batch * cdiv(problem.m, tile[0]) * cdiv(problem.n, tile[1])
        useful = min(cdiv(wanted, tiles), problem.k // (4 * tile[2]))
        partitions = max((count for count in SPACE["partitions"] if count <= useful), default=2)
        yield tiled_template.point(tile, prefetch=1, partitions=partitions)


FAMILY = tiled_template.family(
    "metal_split_k",
    frozenset({Region.SPLIT_K, Region.SKINNY}),
    SPACE,
    _why_unsupported,
    first_guesses=_first_guesses,
)
