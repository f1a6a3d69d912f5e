"""Judges and guesses configs of streaming.cuh, which multiplies few tokens by stacked weights.

Parameters:
    tiles: Tiles of 16 weight rows for each warp.
    warps, wn: Warps that share K, and such teams side by side along N.
    unroll, ahead: Chunks of K that a warp asks for at once, and whether it does so a step early.
    resident: Warps that must fit on a multiprocessor, which caps the registers.
    stages, integers: Only the families of ring.py have these, in the place of `ahead`.
"""

from collections.abc import Iterable
from itertools import product

from autotune.backends.backend import Backend
from autotune.families.cuda import launching
from autotune.families.family import Params
from autotune.ops.matmul.problem import Matmul
from autotune.ops.problem import cdiv

SPACE = {
    "tiles": (1, 2, 4),
    "warps": (1, 2, 3, 4, 6, 8, 12, 16),
    "wn": (1, 2, 4),
    "unroll": (1, 2, 4),
    "ahead": (0, 1),
    "resident": (16, 32),
}
# Past four tiles of 8 tokens, re-reading x through L1 costs more than staging it.
MOST_TOKENS = 32
# The second dimension of a grid.
MOST_MATRICES = 65535
# For each chunk: half of four times `BYTE_ROW` in integers.cuh.
_DIGIT_BYTES = 544


def sum_bytes(params: Params, warps: int, token_tiles: int) -> int:
    """Count the bytes for each warp's 16x8 float32 sums of each of its fragments."""
    return 512 * warps * params["tiles"] * token_tiles


def ring_bytes(one: Matmul, params: Params) -> int:
    """Count one warp's shared memory for ring.cuh, or give 0 if the family has no ring."""
    if "stages" not in params:
        return 0
    depth, packing = 4 * launching.run_length(one) * params["unroll"], one.quantization
    row = depth * launching.weight_bits(one) // 8
    if packing:
        row += cdiv(depth, packing.group_size) * (4 if packing.mode == "affine" else 1)
    digits = params["integers"] * params["unroll"] * _DIGIT_BYTES
    return 16 * row * params["tiles"] * params["stages"] + digits


def ring_constants(one: Matmul, params: Params) -> dict[str, int]:
    return {"stages": 0, "integers": 0, "ahead": 0, **params, "ring_bytes": ring_bytes(one, params)}


def _turns(one: Matmul, params: Params) -> tuple[int, int]:
    """Count the chunks of K, and how many times each warp asks for its share of them."""
    chunks = cdiv(one.k, 4 * launching.run_length(one))
    return chunks, cdiv(chunks, params["warps"] * params["unroll"])


def _ahead(params: Params) -> int:
    return params.get("ahead", 0)


def turns_illegal(one: Matmul, params: Params) -> str | None:
    """Say why the warps cannot share K well. `one` is the product of a single matrix."""
    chunks, turns = _turns(one, params)
    if 4 * chunks < 3 * turns * params["warps"] * params["unroll"]:
        return "over a quarter of the warps' turns along K would be empty"
    return "there is no later step to ask for" if _ahead(params) and turns == 1 else None


def registers(one: Matmul, params: Params) -> int:
    """Estimate a thread's registers: for weights in flight, and for sums."""
    runs = 2 * params["unroll"] * (1 + _ahead(params))
    return 28 + params["tiles"] * (runs * launching.run_registers(one) + 8 + 4 * cdiv(one.m, 8))


def why_illegal(
    one: Matmul, params: Params, backend: Backend, warps: int, blocks: int, shared: int
) -> str | None:
    """Say why a block of `warps` does not suit the product of a single matrix."""
    if 8 * params["tiles"] * params.get("wn", 1) >= max(one.n, 16):
        return "half of the block would lie past N"
    if not (resident := params["resident"] // warps):
        return "the block has more warps than may be resident"
    return turns_illegal(one, params) or launching.block_illegal(
        backend, blocks, 32 * warps, registers(one, params), shared, resident
    )


def constants(one: Matmul, params: Params, warps: int, token_tiles: int) -> dict[str, int]:
    return {
        **ring_constants(one, params),
        "token_tiles": token_tiles,
        "blocks": params["resident"] // warps,
        # A longer step already reads 256 bytes of each row.
        "wide_fetch": params["unroll"] <= 2,
    }


def first_guesses(one: Matmul, matrices: int, backend: Backend) -> Iterable[Params]:
    """Yield points with enough warps to fill the card, each with a few turns along K."""

    def cost(params: Params) -> tuple[float, ...]:
        chunks, turns = _turns(one, params)
        warps = matrices * cdiv(one.n, 16 * params["tiles"]) * params["warps"]
        idle = max(1, params["resident"] * backend.device.cores / warps)
        used = chunks / (turns * params["warps"] * params["unroll"])
        # Short turns are mostly the adding of sums, and long ones leave a tail of late blocks.
        length = (1 + 0.5 / turns) * (1 + turns / 16)
        return idle * length / used**2, abs(params["warps"] * params["wn"] - 6)

    for tiles, unroll, resident in ((1, 2, 32), (1, 1, 32), (2, 2, 16), (1, 4, 16), (1, 2, 16)):
        named = {"tiles": tiles, "unroll": unroll, "ahead": 0, "resident": resident}
        teams = product(SPACE["warps"], SPACE["wn"])
        yield from sorted(({**named, "warps": w, "wn": wn} for w, wn in teams), key=cost)[:2]
    yield {"tiles": 1, "warps": 1, "wn": 1, "unroll": 1, "ahead": 0, "resident": 16}
