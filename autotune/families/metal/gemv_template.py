"""A GEMV of one or a few rows, held in registers: kernels/metal/gemv.metal.

Parameters:
    outputs: Columns for each lane; rows instead when N is 1.
    lanes: Lanes of a simdgroup that share K. The others take further columns.
    vector: Adjacent steps of K that a lane takes at once.
    unroll: How many such blocks are loaded before the first is used.
    simdgroups: Simdgroups in a threadgroup.
    split: How many of them share K for one tile.
    passes: Into how many tiles the rows are divided. A family may leave it out.
"""

from autotune.backends.backend import Backend
from autotune.families.family import Params, Plan
from autotune.families.metal import constraints, launch
from autotune.ops.matmul.problem import FEATURES, Matmul
from autotune.ops.problem import cdiv

SOURCE = "metal/gemv.metal"
# Past this many unrolled multiply-adds the loop outgrows the 12 KB instruction cache.
_LOOP_PRODUCTS = 1024


def point(
    outputs: int, lanes: int, vector: int, unroll: int, simdgroups: int, split: int
) -> Params:
    return {
        "outputs": outputs,
        "lanes": lanes,
        "vector": vector,
        "unroll": unroll,
        "simdgroups": simdgroups,
        "split": split,
    }


def _lane_tile(problem: Matmul, params: Params) -> tuple[int, int]:
    """The rows and columns of one lane's sums."""
    if "passes" in params:
        return cdiv(problem.m, params["passes"]), params["outputs"]
    return (params["outputs"], 1) if problem.n == 1 else (1, params["outputs"])


def tiling_of(problem: Matmul, params: Params) -> launch.Tiling:
    rows, columns = _lane_tile(problem, params)
    tile_columns, simdgroups = 32 // params["lanes"] * columns, params["simdgroups"]
    return launch.Tiling(
        SOURCE,
        rows,
        tile_columns,
        simdgroups,
        tiles_per_group=simdgroups // params["split"],
        band=cdiv(problem.m, rows) if "passes" in params else 1,
        staging_bytes=launch.share_bytes(problem, simdgroups, rows, tile_columns),
        constants={
            "COLUMNS": columns,
            "LANES": params["lanes"],
            "VECTOR": params["vector"],
            "UNROLL": params["unroll"],
            "SPLIT": params["split"],
            # How much of each row of x a lane holds at a time.
            "PIECE": min(params["vector"], (16 if rows <= 4 else 8) // problem.item_bytes),
            "FACTORED": problem.quantization is not None and problem.layout == "nt" and rows <= 2,
        },
    )


def plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    return launch.plan(problem, tiling_of(problem, params), backend)


def why_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    if params["split"] > params["simdgroups"]:
        return "more simdgroups would share K than a threadgroup has"
    # A run of codes lies along the weight's contiguous axis, and each has its own scale.
    along_k = launch.weight_along_k(problem)
    if reason := constraints.run_illegal(
        problem, params["vector" if along_k else "outputs"]
    ) or _waste(problem, params):
        return reason
    tiling = tiling_of(problem, params)
    columns = launch.parts(problem) * tiling.constants["COLUMNS"]
    in_flight = columns * params["vector"] * params["unroll"]
    if tiling.rows * in_flight > _LOOP_PRODUCTS:
        return "the unrolled loop would not fit in the instruction cache"
    norm, runs = problem.norm is not None, columns if along_k else params["vector"]
    registers = (
        tiling.rows * (columns * (1 + tiling.constants["FACTORED"]) + norm)
        + (tiling.rows + norm) * tiling.constants["PIECE"] * problem.item_bytes // 4
        + constraints.weight_registers(problem, in_flight)
        + (2 * runs * params["unroll"] if problem.quantization else 0)
    )
    return constraints.register_illegal(registers) or constraints.limit_illegal(tiling, backend)


def _waste(problem: Matmul, params: Params) -> str | None:
    rows, columns = _lane_tile(problem, params)
    lanes, passes = params["lanes"], params.get("passes", 1)
    if launch.weight_along_k(problem):
        if lanes < 8:
            return "under 8 lanes along a weight's line would use little of each cache line"
        if lanes < 32 and constraints.oversized(32 // lanes * columns, max(problem.widths), 1):
            return "half of the lanes would have no column"
    elif lanes > 8:
        return "under 4 lanes along a weight's line would use little of each cache line"
    if constraints.oversized(columns, max(problem.widths), 1) or constraints.oversized(
        rows, problem.m, 1
    ):
        return "half of a lane's sums would lie outside the output"
    if passes > 1 and (rows < 2 or cdiv(problem.m, rows) < passes):
        return "there are too few rows for so many passes"
    turns = params["split"] * params["unroll"]
    if turns > 1 and turns * lanes * params["vector"] > problem.k:
        return "K is too short to split or unroll so far"
    return None


family = launch.template((SOURCE,), plan, why_illegal, features=FEATURES)
