"""Searches kernels/metal/gemv.metal, which keeps the sums of 1 to 16 rows in registers.

Parameters:
    outputs: Columns for each lane; rows instead when N is 1.
    lanes: Lanes of a simdgroup that share K. The others take further columns.
    vector: Adjacent steps of K that a lane takes at once.
    unroll: How many such blocks are loaded before the first is used.
    simdgroups: Simdgroups in a threadgroup.
    split: How many of them share K for one tile.
    passes: Into how many tiles the rows are divided. A family may leave it out.
"""

from collections.abc import Iterator

from autotune.backends.backend import Backend
from autotune.families.family import Params
from autotune.families.metal import constraints, launch
from autotune.families.metal.constraints import (
    dense_skinny_unsupported,
    quantized_skinny_unsupported,
)
from autotune.ops.matmul.problem import FEATURES, Matmul
from autotune.ops.matmul.regions import LARGEST_EXACT_M, Region
from autotune.ops.problem import cdiv

SOURCE = "metal/gemv.metal"
# Past this many unrolled multiply-adds the loop outgrows the 12 KB instruction cache.
_LOOP_PRODUCTS = 1024
# Up to this many rows in a lane, scaling a run's sum is always less work than scaling its weights.
_ALWAYS_FACTORED = 2


def point(*values: int) -> Params:
    """Name the values of the parameters, which are given in the order above."""
    names = ("outputs", "lanes", "vector", "unroll", "simdgroups", "split", "passes")
    return dict(zip(names, values, strict=False))


def _lane_tile(problem: Matmul, params: Params) -> tuple[int, int]:
    """Return the rows and columns of one lane's sums."""
    if "passes" in params:
        return cdiv(problem.m, params["passes"]), params["outputs"]
    return (params["outputs"], 1) if problem.n == 1 else (1, params["outputs"])


def tiling_of(problem: Matmul, params: Params, factored: bool = False) -> launch.Tiling:
    rows, columns = _lane_tile(problem, params)
    factored = factored or rows <= _ALWAYS_FACTORED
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
            "FACTORED": problem.quantization is not None and problem.layout == "nt" and factored,
        },
    )


def why_illegal(
    problem: Matmul, params: Params, backend: Backend, factored: bool = False
) -> str | None:
    if params["split"] > params["simdgroups"]:
        return "more simdgroups would share K than a threadgroup has"
    # A run of codes lies along the weight's contiguous axis, and each has its own scale.
    along_k = launch.weight_along_k(problem)
    if reason := constraints.run_illegal(
        problem, params["vector" if along_k else "outputs"]
    ) or _waste(problem, params):
        return reason
    tiling = tiling_of(problem, params, factored)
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


_family = launch.template(tiling_of, why_illegal, SOURCE, features=FEATURES)


_DENSE_SPACE = {
    "outputs": (1, 2, 4, 8),
    "lanes": (1, 2, 4, 8, 16, 32),
    "vector": (2, 4, 8, 16),
    "unroll": (1, 2, 4),
    "simdgroups": (1, 2, 4, 8, 16),
    "split": (1, 2, 4, 8, 16),
}


def _dense_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.m > 1 and problem.n > 1:
        return "it serves M of 1 or N of 1"
    return constraints.dense_unsupported(problem) or constraints.rows_unsupported(problem)


def _dense_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    load = launch.WIDEST_LOAD_BYTES // problem.item_bytes
    if launch.weight_along_k(problem):
        yield point(4, 32, load, 2, 4, 1)
        yield point(2, 32, load, 2, 8, 4)
        yield point(1, 32, load, 1, 8, 8)
        yield point(1, 32, load, 1, 4, 1)
    else:
        yield point(load, 4, 4, 1, 8, 8)
        yield point(4, 8, 4, 2, 8, 8)
        yield point(4, 2, 4, 1, 4, 1)


DENSE = _family("metal_gemv", {Region.GEMV}, _DENSE_SPACE, _dense_unsupported, _dense_guesses)


_SKINNY_SPACE = {
    **_DENSE_SPACE,
    "simdgroups": (1, 2, 4, 8),
    "split": (1, 2, 4, 8),
    "passes": (1, 2, 4),
}


def _skinny_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    # On M1 and M2, and for float32 or nn anywhere, stock pads these rows to a GEMM tile.
    load = launch.WIDEST_LOAD_BYTES // problem.item_bytes
    if launch.weight_along_k(problem):
        points = [(2, 32, load, 2, 4, 1), (4, 32, load, 1, 4, 2), (1, 16, 4, 4, 2, 1)]
        points.append((1, 32, load, 1, 8, 8))
    else:
        points = [(4, 4, 4, 1, 8, 8), (8, 8, 4, 1, 8, 8), (2, 2, 4, 1, 4, 4)]
    return (point(*values, 1 if problem.m <= 8 else 2) for values in points)


SKINNY = _family(
    "metal_skinny", {Region.SKINNY}, _SKINNY_SPACE, dense_skinny_unsupported, _skinny_guesses
)


_QUANTIZED_SPACE = {
    "outputs": (1, 2, 4, 8),
    "lanes": (8, 16, 32),
    "vector": (8, 16, 32),
    "unroll": (1, 2, 4),
    "simdgroups": (1, 2, 4, 8),
    "split": (1, 2, 4, 8),
}


def _quantized_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.m > 1:
        return "it serves M of 1"
    reason = constraints.quantized_unsupported(problem)
    return reason or constraints.packed_along_k_unsupported(problem)


def _quantized_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    for vector in (32, 16):
        yield point(4, 32, vector, 1, 4, 1)
        yield point(2, 32, vector, 2, 2, 1)
        yield point(1, 32, vector, 1, 4, 4)


QUANTIZED = _family(
    "metal_quantized_gemv",
    {Region.GEMV},
    _QUANTIZED_SPACE,
    _quantized_unsupported,
    _quantized_guesses,
)


_QUANTIZED_SKINNY_SPACE = {**_QUANTIZED_SPACE, "passes": (1, 2, 4)}


def _quantized_skinny_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    # Stock reads and unpacks the weights again for each row at M=2 on M1 and M2.
    passes = 1 if problem.m <= 8 else 2
    for vector in (16, 32):
        for outputs, lanes, split in ((4, 32, 1), (2, 16, 1), (2, 32, 4)):
            yield point(outputs, lanes, vector, 1, 4, split, passes)


QUANTIZED_SKINNY = _family(
    "metal_quantized_skinny",
    {Region.SKINNY},
    _QUANTIZED_SKINNY_SPACE,
    quantized_skinny_unsupported,
    _quantized_skinny_guesses,
)


def _factored_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.m <= _ALWAYS_FACTORED:
        return f"up to M of {_ALWAYS_FACTORED}, the other GEMV families scale each sum already"
    return quantized_skinny_unsupported(problem, backend)


def _factored_tiling(problem: Matmul, params: Params) -> launch.Tiling:
    return tiling_of(problem, params, factored=True)


def _factored_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    if _lane_tile(problem, params)[0] <= _ALWAYS_FACTORED:
        return "for so few rows in a lane, metal_quantized_skinny is the same kernel"
    return why_illegal(problem, params, backend, factored=True)


def _factored_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    # A long run spreads the cost of scaling, and many columns that of adding up x.
    for outputs, vector in ((4, 32), (2, 32), (2, 16), (1, 32)):
        yield point(outputs, 32, vector, 1, 4, 1, 1 if problem.m <= 5 else 2)


# It saves a multiplication for each weight, but doubles the sums in registers, and with an offset
# adds up each row of x. Only a race can tell whether that pays.
QUANTIZED_FACTORED = launch.template(
    _factored_tiling, _factored_illegal, SOURCE, features=FEATURES
)(
    "metal_quantized_skinny_factored",
    {Region.SKINNY},
    _QUANTIZED_SKINNY_SPACE,
    _factored_unsupported,
    _factored_guesses,
)


_NN_SPACE = {
    "outputs": (8, 16, 32),
    "lanes": (1, 2, 4, 8),
    "vector": (1, 2, 4),
    "unroll": (1, 2),
    "simdgroups": (1, 2, 4, 8),
    "split": (1, 2, 4, 8),
    "passes": (1, 2, 3, 4, 5, 6, 7, 8),
}
# A lane that keeps more sums than this has no registers left for its weights.
_MOST_SUMS = 64


def _nn_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.layout != "nn" or problem.m > LARGEST_EXACT_M:
        return f"it serves transpose=False, for M up to {LARGEST_EXACT_M}"
    return constraints.quantized_unsupported(problem)


def _nn_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    assert problem.quantization is not None
    outputs = max(8, constraints.shortest_run(problem.quantization))
    passes = next(p for p in _NN_SPACE["passes"] if cdiv(problem.m, p) * outputs <= _MOST_SUMS)
    for lanes, split in ((2, 8), (4, 8), (1, 4)):
        yield point(outputs, lanes, 2, 1, 8, split, passes)


QUANTIZED_NN = _family(
    "metal_quantized_gemv_nn", {Region.GEMV, Region.SKINNY}, _NN_SPACE, _nn_unsupported, _nn_guesses
)
