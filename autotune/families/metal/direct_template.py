"""Simdgroup matrices filled straight from device memory: kernels/metal/gemm_direct.metal.

Parameters:
    bm, bn: The rows and columns of one simdgroup's tile.
    vector: Adjacent steps of K that a lane takes at once; a simdgroup takes 8 times as many.
    simdgroups: Simdgroups in a threadgroup.
    split: How many of them share K for one tile.
"""

from autotune.backends.backend import Backend
from autotune.families.family import Params, Plan
from autotune.families.metal import constraints, launch
from autotune.ops.matmul.problem import FEATURES, Matmul
from autotune.ops.problem import cdiv

SOURCE = "metal/gemm_direct.metal"
# Tiles that run together then share both their rows and their columns in the cache.
_BAND = 4
# Past this many unrolled matrix products the loop outgrows the instruction cache.
_LOOP_PRODUCTS = 256


def point(bm: int, bn: int, vector: int, simdgroups: int, split: int) -> Params:
    return {"bm": bm, "bn": bn, "vector": vector, "simdgroups": simdgroups, "split": split}


def tiling_of(
    problem: Matmul, params: Params, source: str = SOURCE, product: tuple[int, int] = (8, 8)
) -> launch.Tiling:
    """`product` is the rows and columns of one matrix product."""
    bm, bn, simdgroups, split = params["bm"], params["bn"], params["simdgroups"], params["split"]
    return launch.Tiling(
        source,
        bm,
        bn,
        simdgroups,
        tiles_per_group=simdgroups // split,
        band=min(_BAND, cdiv(problem.m, bm)),
        staging_bytes=launch.share_bytes(problem, simdgroups, bm, bn) if split > 1 else 0,
        constants={
            "DOWN": bm // product[0],
            "ACROSS": bn // product[1],
            "VECTOR": params["vector"],
            "SPLIT": split,
            # How much of each row of x a lane holds at a time.
            "PIECE": min(params["vector"], launch.WIDEST_LOAD_BYTES // problem.item_bytes),
        },
    )


def plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    return launch.plan(problem, tiling_of(problem, params), backend)


def waste_illegal(
    problem: Matmul, params: Params, product: tuple[int, int], step: int
) -> str | None:
    """Why a point does not suit the problem, if a simdgroup takes `step` of K at a time."""
    if params["split"] > params["simdgroups"]:
        return "more simdgroups would share K than a threadgroup has"
    if reason := constraints.run_illegal(problem, params["vector"]):
        return reason
    sizes = (problem.m, max(problem.widths))
    if any(map(constraints.oversized, (params["bm"], params["bn"]), sizes, product)):
        return "half of the tile would lie outside the output"
    if params["split"] > 1 and step * params["split"] > problem.k:
        return "K is too short to split so far"
    return None


def why_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    vector = params["vector"]
    if reason := waste_illegal(problem, params, (8, 8), 8 * vector):
        return reason
    down, across = params["bm"] // 8, launch.parts(problem) * params["bn"] // 8
    if down * across * vector > _LOOP_PRODUCTS:
        return "the unrolled loop would not fit in the instruction cache"
    tiling = tiling_of(problem, params)
    norm = problem.norm is not None
    registers = (
        2 * (down * across + down + across)
        + 2 * (down + norm) * tiling.constants["PIECE"] * problem.item_bytes // 4
        + down * norm
        + constraints.weight_registers(problem, 2 * across * vector)
        + (4 * across if problem.quantization else 0)
    )
    return constraints.register_illegal(registers) or constraints.limit_illegal(tiling, backend)


family = launch.template((SOURCE,), plan, why_illegal, features=FEATURES)
