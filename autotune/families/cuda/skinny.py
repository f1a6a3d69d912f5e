"""Few tokens on the tensor cores, with each weight read once, straight into registers."""

from collections.abc import Iterator

from autotune.backends.backend import Backend
from autotune.families.cuda import launching
from autotune.families.family import Family, Params, Plan
from autotune.problem import Problem, cdiv
from autotune.regions.classifier import Region

_SOURCE = "cuda/skinny.cu"
# Past four tiles of 8 tokens, re-reading x through L1 costs more than staging it.
_MOST_TOKENS = 32


def refusal(problem: Problem, backend: Backend) -> str | None:
    if problem.m > _MOST_TOKENS:
        return f"it covers M up to {_MOST_TOKENS}"
    return launching.tensor_core_refusal(problem, backend)


def _shared_bytes(problem: Problem, params: Params) -> int:
    """Each warp leaves 16x8 float32 sums for each of its fragments."""
    return 512 * params["warps"] * params["tiles"] * cdiv(problem.m, 8)


def objection(problem: Problem, params: Params, backend: Backend) -> str | None:
    tiles, warps, unroll = params["tiles"], params["warps"], params["unroll"]
    chunks = cdiv(problem.k, 4 * launching.run_length(problem))
    turns = cdiv(chunks, warps * unroll)
    if 4 * chunks < 3 * turns * warps * unroll:
        return "over a quarter of the warps' turns along K would be empty"
    if params["ahead"] and turns == 1:
        return "there is no later step to ask for"
    if tiles > 1 and 2 * launching.tile_count(problem, 16 * tiles) < backend.device.cores:
        return "over half of the multiprocessors would be idle"
    held = 2 * tiles * unroll * (1 + params["ahead"]) * launching.run_registers(problem)
    registers = 28 + held + tiles * (8 + 4 * cdiv(problem.m, 8))
    blocks = launching.tile_count(problem, 16 * tiles)
    return launching.block_objection(
        backend, blocks, 32 * warps, registers, _shared_bytes(problem, params)
    )


def seeds(problem: Problem, backend: Backend) -> Iterator[Params]:
    # With few blocks, more warps along K are the only way to keep enough loads in flight.
    few = launching.tile_count(problem, 16) < 3 * backend.device.cores
    for warps in (16, 8, 4, 2) if few else (4, 8, 2):
        for tiles, unroll, ahead in ((1, 2, 0), (2, 2, 0), (1, 4, 0), (1, 1, 0)):
            yield {"tiles": tiles, "warps": warps, "unroll": unroll, "ahead": ahead, "l2": 0}


def plan(problem: Problem, params: Params, backend: Backend) -> Plan:
    named = {**params, "token_tiles": cdiv(problem.m, 8)}
    threads, shared = 32 * params["warps"], _shared_bytes(problem, params)
    kernel = launching.build(problem, backend, _SOURCE, named, threads, shared)
    return launching.single_launch(problem, kernel, 16 * params["tiles"], _MOST_TOKENS)


FAMILY = Family(
    "cuda_skinny",
    frozenset({Region.GEMV, Region.SKINNY}),
    {
        "tiles": (1, 2, 4),
        "warps": (1, 2, 3, 4, 6, 7, 8, 12, 14, 16, 28, 32),
        "unroll": (1, 2, 4, 8),
        "ahead": (0, 1),
        "l2": (0, 1, 2),
    },
    refusal,
    plan,
    objection,
    seeds,
    sources=(_SOURCE,),
)
