"""Decode attention on simdgroup matrices, with the keys split over the chip."""

from collections.abc import Iterator

from autotune.backends.backend import Backend
from autotune.families.family import Family, Params
from autotune.families.metal import attention_launch, constraints
from autotune.families.metal.attention_launch import Tiling
from autotune.ops.attention.problem import Attention

_SPLITS = (1, 4, 8, 16, 32, 64, 128)
# A kernel that needs many registers is allowed fewer threads than the chip's limit.
_MOST_THREADS = 512
# Simdgroups for each core that are enough to hide the latency of memory.
_SATURATING = 32
# For a chip that does not tell its cores.
_TYPICAL_CORES = 16


def why_unsupported(problem: Attention, backend: Backend) -> str | None:
    if problem.head_size % 8 or problem.value_size % 8:
        return "it reads heads in runs of 8 elements"
    if problem.head_size > 576 or problem.value_size > 512:
        return "the queries of such wide heads do not fit in threadgroup memory"
    return None


def why_illegal(
    problem: Attention, params: Params, backend: Backend, more_bytes: int = 0
) -> str | None:
    """`more_bytes` is the threadgroup memory that a variant of the kernel adds."""
    tiling, splits = Tiling(problem, params), params["splits"]
    if constraints.oversized(tiling.rows, problem.group * problem.rows, 8):
        return "half of the tile's rows would be empty"
    if tiling.simdgroups * params["chunks"] * 32 >= 2 * max(problem.value_size, 32):
        return "half of the simdgroup's columns would be empty"
    if not tiling.rows <= tiling.threads <= _MOST_THREADS:
        return f"{tiling.threads} threads are too few for the rows, or too many for a group"
    if (needed := tiling.shared_bytes + more_bytes) > backend.limits.shared_bytes:
        return f"it needs {needed} bytes of threadgroup memory, over the limit"
    if splits > 1 and splits * tiling.keys > problem.keys:
        return "some splits would have no keys"
    return constraints.register_illegal(tiling.registers)


def first_guesses(problem: Attention, backend: Backend) -> Iterator[Params]:
    """The tallest tiles, which read the cache fewest times, with splits that fill the chip."""
    wanted = _SATURATING * (backend.device.cores or _TYPICAL_CORES)
    for row_tiles in (8, 4, 2, 1):
        for key_tiles in (2, 1, 4):
            point = {"row_tiles": row_tiles, "key_tiles": key_tiles, "chunks": 1}
            tiling = Tiling(problem, point)
            busy = tiling.teams(1, problem.rows) * tiling.simdgroups
            points = ({**point, "splits": splits} for splits in _SPLITS)
            legal = [p for p in points if not why_illegal(problem, p, backend)]
            yield from [p for p in legal if p["splits"] * busy >= wanted][:1] or legal[-1:]


def scratch_bytes(problem: Attention, params: Params) -> int:
    parts = params["splits"] if params["splits"] > 1 else 0
    return 4 * parts * problem.heads * problem.rows * (problem.value_size + 2)


FAMILY = Family(
    "metal_attention",
    frozenset({"attention"}),
    {"row_tiles": (1, 2, 4, 8), "key_tiles": (1, 2, 4), "chunks": (1, 2), "splits": _SPLITS},
    why_unsupported,
    attention_launch.plan,
    why_illegal,
    first_guesses,
    scratch_bytes,
    attention_launch.SOURCES,
    operation="attention",
)
