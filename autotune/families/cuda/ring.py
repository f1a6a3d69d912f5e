"""Searches the few-token kernels with their weights streamed through shared memory (ring.cuh).

Parameters, beside those of streaming.py:
    stages: The steps of weights that each warp has on their way.
    integers: Whether one token meets 4-bit codes on the integer tensor cores (integers.cuh).
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from autotune.backends.backend import Backend
from autotune.families.cuda import experts, launching, skinny
from autotune.families.family import Family, Params
from autotune.ops.experts.problem import ExpertProduct
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region
from autotune.ops.problem import cdiv

# More tokens are bound by reading x, which a ring's shared memory pushes out of L1.
_MOST_TOKENS = 8
# With more warps, or more tiles for each, the loop would spill its registers.
_RESIDENT, _WARPS = 16, (1, 2, 3, 4, 5, 6, 7, 8, 12, 14, 16)
# A warp takes about as long to start and to add up its sums as to multiply this many chunks.
_START_CHUNKS = 1.2
_RING = {
    "tiles": (1, 2),
    "unroll": (2, 4),
    "stages": (1, 2, 3),
    "integers": (0, 1),
    "resident": (_RESIDENT,),
}


def _one(problem: Matmul | ExpertProduct) -> Matmul:
    """Give the product of one matrix and all of the step's tokens."""
    return problem if isinstance(problem, Matmul) else problem.product(problem.step_tokens)


def _unsupported(base: Family, problem: Any, backend: Backend) -> str | None:
    one = _one(problem)
    if one.m > _MOST_TOKENS:
        return f"it covers up to {_MOST_TOKENS} tokens"
    if one.k * launching.weight_bits(one) % 32:
        return "an asynchronous copy needs rows of whole words"
    return base.why_unsupported(problem, backend)


def _has_integers(one: Matmul) -> bool:
    packing = one.quantization
    if not packing or one.m > 1:
        return False
    return (packing.mode, packing.bits) == ("affine", 4) and packing.group_size >= 64


def _illegal(base: Family, problem: Any, params: Params, backend: Backend) -> str | None:
    one = _one(problem)
    if params["integers"] and not _has_integers(one):
        return "integers serve one token, and 4-bit affine groups of at least 64"
    depth = 4 * launching.run_length(one) * params["unroll"]
    passes = getattr(problem, "combine", 0) or 1
    if params["stages"] > cdiv(passes * cdiv(one.k, depth), params["warps"]):
        return "a warp has fewer steps than stages"
    return base.why_illegal(problem, params, backend)


def _in_every_guess(problem: Matmul | ExpertProduct) -> Params:
    integers = int(_has_integers(_one(problem)))
    return {"tiles": 1, "stages": 1, "integers": integers, "resident": _RESIDENT}


def _guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    """Yield points of one stage, by the chunks that a multiprocessor's warps work through."""
    blocks, chunks = (
        launching.tile_count(problem, 16),
        problem.k / (4 * launching.run_length(problem)),
    )

    def cost(point: tuple[int, int]) -> float:
        warps, unroll = point
        whole, last = divmod(blocks / (_RESIDENT // warps * backend.device.cores), 1)
        # A last wave that is nearly empty is bound by latency, and takes over half as long.
        waves = whole + (last and max(last, 0.6))
        return waves * (math.ceil(chunks / (warps * unroll)) * unroll + _START_CHUNKS)

    for warps, unroll in sorted(product(_WARPS, _RING["unroll"]), key=cost):
        yield {**_in_every_guess(problem), "warps": warps, "unroll": unroll}


def _as_rings(base: Family, problem: ExpertProduct, backend: Backend) -> Iterator[Params]:
    """Yield the base family's guesses, with no more warps than a ring's registers allow."""
    for point in base.first_guesses(problem, backend):
        if point["tiles"] == 1:
            own = {**point, **_in_every_guess(problem), "unroll": max(2, point["unroll"])}
            yield {name: value for name, value in own.items() if name != "ahead"}


def _through_a_ring(base: Family, name: str, **space: tuple[int, ...]) -> Family:
    kept = {key: values for key, values in base.space.items() if key not in ("ahead", "wide_fetch")}
    return replace(
        base,
        name=name,
        space={**kept, **_RING, **space},
        why_unsupported=partial(_unsupported, base),
        why_illegal=partial(_illegal, base),
        first_guesses=partial(_as_rings, base),
    )


# Without the integers a ring only ties with registers, so more tokens try it after the others.
RING = replace(
    _through_a_ring(skinny.FAMILY, "cuda_ring", warps=_WARPS),
    regions=frozenset({Region.GEMV}),
    first_guesses=_guesses,
)
GATHER = _through_a_ring(experts.SKINNY, "cuda_gather_ring", bm=(8,))
COMBINE = _through_a_ring(experts.COMBINE, "cuda_combine_ring", warps=_WARPS)
