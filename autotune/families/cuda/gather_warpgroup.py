"""The GEMM on Hopper's asynchronous tensor cores, over rows that are sorted by expert."""

from collections.abc import Iterator

from autotune.backends.backend import Backend
from autotune.families import legality, segments
from autotune.families.cuda import gathering, warpgroup
from autotune.families.family import Family, Params, Plan
from autotune.ops.experts.problem import GATES, ExpertProduct
from autotune.ops.matmul.regions import Region
from autotune.ops.problem import LARGEST_SIZE

_SOURCES = {"nt": "cuda/gather_warpgroup.cu", "nn": "cuda/gather_warpgroup_nn.cu"}
_LEAST_ROWS_EACH = 8


def why_unsupported(problem: ExpertProduct, backend: Backend) -> str | None:
    if reason := warpgroup.card_unsupported(backend) or segments.why_unsupported(problem):
        return reason
    # With transpose=False, the same weights as the forward product reads them.
    forward = problem if problem.transpose else problem.backward or problem
    if reason := gathering.grouped_unsupported(forward, backend):
        return reason
    if problem.rows_each < _LEAST_ROWS_EACH:
        return f"its products are 64 rows wide, and an expert gets under {_LEAST_ROWS_EACH}"
    return None


def why_illegal(problem: ExpertProduct, params: Params, backend: Backend) -> str | None:
    reason = segments.height_illegal(problem, params["bm"], least=64)
    return reason or warpgroup.tile_illegal(problem.product(params["bm"]), params, backend, 1)


def _estimate(problem: ExpertProduct, params: Params) -> float:
    """All the tiles' work, with their unpacking and copying."""
    bm, bn = params["bm"], params["bn"]
    tiles = segments.padded_rows(problem, bm) / bm * gathering.column_tiles(problem, bn)
    return tiles * (bm + 64) * (bn + 32)


def first_guesses(problem: ExpertProduct, backend: Backend) -> Iterator[Params]:
    """Each tile in order of its estimate, with two groups of warps and four stages if they fit."""
    points = [p for p in legality.legal_points(FAMILY, problem, backend) if p["persistent"]]
    points.sort(key=warpgroup.pipeline_rank, reverse=True)
    tiles = {(p["bm"], p["bn"]): p for p in points}
    return iter(sorted(tiles.values(), key=lambda p: _estimate(problem, p)))


def plan(problem: ExpertProduct, params: Params, backend: Backend) -> Plan:
    one = problem.product(1)
    named, shared = warpgroup.constants(one, params), warpgroup.shared_bytes(one, params)
    source = _SOURCES[one.layout]
    kernel = gathering.build(problem, backend, source, named, named["threads"], shared)
    # A block that stays copies its next tile while it stores the last.
    resident = min(named["blocks"], max(1, backend.limits.shared_bytes // (shared + 1024)))
    blocks = resident * backend.device.cores if params["persistent"] else LARGEST_SIZE
    return gathering.grouped_plan(problem, params, backend, kernel, blocks)


FAMILY = Family(
    "cuda_gather_warpgroup",
    frozenset({Region.STEEL}),
    {**warpgroup.TILES, "bm": (64, 128, 192, 256), "persistent": (0, 1)},
    why_unsupported,
    plan,
    why_illegal,
    first_guesses,
    sources=(*_SOURCES.values(), gathering.SEGMENTS),
    operation="experts",
    features=frozenset(GATES),
)
