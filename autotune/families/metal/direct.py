"""Simdgroup matrices filled straight from device memory: kernels/metal/gemm_direct.metal.

Parameters:
    bm, bn: The rows and columns of one simdgroup's tile.
    vector: Adjacent steps of K that a lane takes at once; a simdgroup takes 8 times as many.
    simdgroups: Simdgroups in a threadgroup.
    split: How many of them share K for one tile.
"""

from autotune.backends.backend import Backend
from autotune.families.family import Params, Plan
from autotune.families.metal import launch, rules
from autotune.ops.matmul.problem import Matmul
from autotune.ops.problem import cdiv

SOURCE = "metal/gemm_direct.metal"
# Tiles that run together then share both their rows and their columns in the cache.
_BAND = 4
# Past this many unrolled matrix products the loop outgrows the instruction cache.
_LOOP_PRODUCTS = 256


def point(bm: int, bn: int, vector: int, simdgroups: int, split: int) -> Params:
    return {"bm": bm, "bn": bn, "vector": vector, "simdgroups": simdgroups, "split": split}


def _tiling(problem: Matmul, params: Params) -> launch.Tiling:
    bm, bn, simdgroups, split = params["bm"], params["bn"], params["simdgroups"], params["split"]
    return launch.Tiling(
        SOURCE,
        bm,
        bn,
        simdgroups,
        tiles_per_group=simdgroups // split,
        band=min(_BAND, cdiv(problem.m, bm)),
        staging_bytes=4 * simdgroups * launch.parts(problem) * bm * bn if split > 1 else 0,
        constants={
            "DOWN": bm // 8,
            "ACROSS": bn // 8,
            "VECTOR": params["vector"],
            "SPLIT": split,
            # How much of each row of x a lane holds at a time.
            "PIECE": min(params["vector"], launch.WIDEST_LOAD_BYTES // problem.item_bytes),
        },
    )


def plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    return launch.plan(problem, _tiling(problem, params), backend)


def objection(problem: Matmul, params: Params, backend: Backend) -> str | None:
    bm, bn, vector, split = params["bm"], params["bn"], params["vector"], params["split"]
    if split > params["simdgroups"]:
        return "more simdgroups would share K than a threadgroup has"
    if reason := rules.run_objection(problem, vector):
        return reason
    if rules.oversized(bm, problem.m, 8) or rules.oversized(bn, max(problem.widths), 8):
        return "half of the tile would lie outside the output"
    if split > 1 and 8 * vector * split > problem.k:
        return "K is too short to split so far"
    down, across = bm // 8, launch.parts(problem) * bn // 8
    if down * across * vector > _LOOP_PRODUCTS:
        return "the unrolled loop would not fit in the instruction cache"
    tiling = _tiling(problem, params)
    registers = (
        2 * (down * across + down + across)
        + 2 * down * tiling.constants["PIECE"] * problem.item_bytes // 4
        + rules.weight_registers(problem, 2 * across * vector)
        + (4 * across if problem.quantization else 0)
    )
    return rules.register_objection(registers) or rules.limit_objection(tiling, backend)


family = launch.design((SOURCE,), plan, objection)
