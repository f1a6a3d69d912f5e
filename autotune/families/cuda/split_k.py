"""The tiled GEMM with K split over blocks, and a second launch that adds the parts in order."""

from collections.abc import Iterator
from itertools import islice

from autotune.backends.backend import Backend
from autotune.families.cuda import launching, reducing, tiling
from autotune.families.family import Family, Params, Plan
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region

_SPLITS = (2, 4, 8, 16, 32)


def why_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    reason = reducing.why_illegal(problem, params, backend)
    return reason or tiling.why_illegal(problem, params, backend, params["splits"])


def first_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    # The parts that the widest tile needs to fill the card, and fewer with narrower tiles.
    needed = backend.device.cores / tiling.blocks(problem, {"bm": 128, "bn": 128})
    most = max((splits for splits in _SPLITS if splits <= needed), default=2)
    for splits in (s for s in reversed(_SPLITS) if s <= most):
        for tile in islice(tiling.first_guesses(problem, backend, splits), 3):
            yield {**tile, "splits": splits}


def plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    return reducing.plan(problem, params, backend, tiling.build(problem, params, backend))


FAMILY = Family(
    "cuda_split_k",
    frozenset({Region.SPLIT_K}),
    # Blocks share K here, so few warps need to, and the parts are too short for long pipelines.
    {
        **tiling.SPACE,
        "bk": (64, 128, 256, 512),
        "wk": (1, 2, 4),
        "stages": (2, 3, 4),
        "splits": _SPLITS,
    },
    launching.tensor_core_unsupported,
    plan,
    why_illegal,
    first_guesses,
    reducing.scratch_bytes,
    sources=(tiling.SOURCE, reducing.SOURCE),
    operation="matmul",
    features=launching.EPILOGUES,
)
