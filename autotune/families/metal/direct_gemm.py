"""Searches kernels/metal/gemm_direct.metal, which fills its matrices straight from device memory.

Parameters:
    bm, bn: The rows and columns of one simdgroup's tile.
    vector: Adjacent steps of K that a lane takes at once; a simdgroup takes 8 times as many.
    simdgroups: Simdgroups in a threadgroup.
    split: How many of them share K for one tile.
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
    """Divide the output into tiles. `product` is the rows and columns of one matrix product."""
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


def waste_illegal(
    problem: Matmul, params: Params, product: tuple[int, int], step: int
) -> str | None:
    """Say why a point does not suit the problem, if a simdgroup takes `step` of K at a time."""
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


_family = launch.template(tiling_of, why_illegal, SOURCE, features=FEATURES)


_GEMM_SPACE = {
    "bm": (16, 32, 64),
    "bn": (8, 16, 32, 64),
    "vector": (1, 2, 4, 8, 16, 32),
    "simdgroups": (1, 2, 4, 8),
    "split": (1, 2, 4, 8),
}


def _gemm_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.m <= LARGEST_EXACT_M:
        return f"it serves M above {LARGEST_EXACT_M}"
    return (
        constraints.standard_unsupported(problem)
        or constraints.rows_unsupported(problem)
        or constraints.packed_along_k_unsupported(problem)
    )


def _gemm_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    if problem.quantization:
        yield point(32, 16, 16, 4, 4)
        yield point(32, 8, 32, 4, 1)
    else:
        # metal-flash-attention's choice for M3 and later, and the same with wider loads.
        yield point(32, 32, 1, 1, 1)
        yield point(32, 32, 4, 4, 1)
        yield point(32, 16, 4, 8, 8)


GEMM = _family(
    "metal_gemm_direct",
    {Region.STEEL, Region.SPLIT_K},
    _GEMM_SPACE,
    _gemm_unsupported,
    _gemm_guesses,
)


_SKINNY_SPACE = {
    "bm": (8, 16),
    "bn": (8, 16, 32, 64),
    "vector": (1, 2, 4, 8, 16),
    "simdgroups": (1, 2, 4, 8),
    "split": (1, 2, 4, 8),
}


def _skinny_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    bm = 8 if problem.m <= 8 else 16
    yield point(bm, 16, 8, 4, 4)
    yield point(bm, 32, 4, 8, 8)
    yield point(bm, 8, 8, 4, 1)


SKINNY = _family(
    "metal_skinny_mma", {Region.SKINNY}, _SKINNY_SPACE, dense_skinny_unsupported, _skinny_guesses
)


_QUANTIZED_SKINNY_SPACE = {**_SKINNY_SPACE, "vector": (8, 16, 32)}


def _quantized_skinny_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    # Stock's kernel of this kind needs N and K to be round and large, and M of 3, 4 or 6.
    bm = 8 if problem.m <= 8 else 16
    for vector in (16, 32):
        yield point(bm, 16, vector, 4, 4)
        yield point(bm, 32, vector, 4, 4)
        yield point(bm, 8, vector, 2, 1)


QUANTIZED_SKINNY = _family(
    "metal_quantized_skinny_mma",
    {Region.SKINNY},
    _QUANTIZED_SKINNY_SPACE,
    quantized_skinny_unsupported,
    _quantized_skinny_guesses,
)
