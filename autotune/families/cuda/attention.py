"""Decode attention on the tensor cores, with the keys split over the card."""

from collections.abc import Iterator

from autotune.backends import cuda
from autotune.backends.backend import Backend
from autotune.families.cuda import attention_launch, launching
from autotune.families.cuda.attention_launch import Tiling
from autotune.families.family import Family, Params
from autotune.ops.attention.problem import Attention
from autotune.ops.problem import cdiv

# Up to here a step waits on the host, for which a second launch costs more than it saves.
ONE_LAUNCH_KEYS = 4096
_SPLITS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
# A multiprocessor keeps this much shared memory for each block's own use.
_RESERVED_BYTES = 1024


def refusal(problem: Attention, backend: Backend) -> str | None:
    if cuda.capability(backend) < 80:
        return "it needs compute capability 8.0 or later"
    if problem.dtype == "float32":
        return "tensor cores would round float32 operands"
    if problem.head_size % 8 or problem.value_size % 8:
        return "it reads heads in pieces of 8 elements"
    if problem.head_size > 576 or problem.value_size > 512:
        return "a tile of such wide heads does not fit in shared memory"
    if problem.value_size > 256 and problem.value_size % 32:
        return "two warps cannot share these values equally"
    return None


def objection(problem: Attention, params: Params, backend: Backend) -> str | None:
    tiling, resident = Tiling(problem, params), params["resident"]
    packed, splits = problem.group * problem.rows, params["splits"]
    if params["row_warps"] > 1 and tiling.rows >= 2 * packed:
        return "half of the warps would have no rows"
    if tiling.rows < min(packed, 64) and problem.keys > ONE_LAUNCH_KEYS and tiling.value_warps == 1:
        return "a long cache would be read again for each block of rows"
    if tiling.threads < 128:
        return "too few threads to keep a multiprocessor's loads in flight"
    if problem.quantization and params["stages"] > 1:
        return "registers hold one packed tile"
    if params["passes"] > 1 and (problem.keys <= ONE_LAUNCH_KEYS or splits == 1):
        return "a second launch would cost more than it saves"
    if splits > 1 and splits * tiling.keys > problem.keys:
        return "some splits would have no keys"
    if splits > 1 and tiling.teams(1, problem.rows) * splits >= 2 * resident * backend.device.cores:
        return "half as many splits would fill the card"
    shared = resident * (tiling.shared_bytes + _RESERVED_BYTES) - _RESERVED_BYTES
    return launching.block_objection(backend, 1, tiling.threads, tiling.registers, shared, resident)


def seeds(problem: Attention, backend: Backend) -> Iterator[Params]:
    """All of a KV head's rows in one block, and as many splits as fill the card."""
    long = problem.keys > ONE_LAUNCH_KEYS
    tall = next((n for n in (1, 2, 4) if 16 * n >= problem.group * problem.rows), 8)
    stages = (1,) if problem.quantization else (2, 3)
    for row_warps in dict.fromkeys((tall, max(tall // 2, 1), 1) if long else (1, tall)):
        for warps, warp_keys, resident in (
            (4, 16, 2),
            (8, 16, 1),
            (4, 32, 2),
            (8, 32, 1),
            (2, 16, 1),
        ):
            for depth in stages:
                point = {"row_warps": row_warps, "key_warps": cdiv(warps, row_warps)}
                point |= {"warp_keys": warp_keys, "stages": depth, "resident": resident}
                points = ({**point, "splits": n, "passes": 1 + (long and n > 1)} for n in _SPLITS)
                legal = [p for p in points if not objection(problem, p, backend)]
                yield from [p for p in legal if long or p["splits"] <= 16][-1:]


def scratch_bytes(problem: Attention, params: Params) -> int:
    return 4 * problem.heads * problem.rows * params["splits"] * Tiling(problem, params).part_floats


FAMILY = Family(
    "cuda_attention",
    frozenset({"attention"}),
    {
        "row_warps": (1, 2, 4, 8),
        "key_warps": (1, 2, 4, 8),
        "warp_keys": (16, 32, 64),
        "stages": (1, 2, 3, 4),
        "resident": (1, 2, 3, 4),
        "splits": _SPLITS,
        "passes": (1, 2),
    },
    refusal,
    attention_launch.plan,
    objection,
    seeds,
    scratch_bytes,
    attention_launch.SOURCES,
    operation="attention",
)
