"""Up to 16 tokens times a dense KxN weight, in float32 arithmetic."""

from collections.abc import Iterator

from autotune.backends.backend import Backend
from autotune.families.cuda import launching
from autotune.families.family import Family, Params, Plan
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import LARGEST_EXACT_M, Region
from autotune.ops.problem import cdiv

_SOURCE = "cuda/gemv_nn.cu"
# Two lanes fill a 32-byte sector, the least that memory delivers.
_LANES = (2, 4, 8, 16, 32)


def why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.m > LARGEST_EXACT_M:
        return f"it covers M up to {LARGEST_EXACT_M}"
    if problem.quantization:
        return "it covers dense weights only"
    return launching.why_unsupported(problem, backend, "nn")


def _columns(problem: Matmul, params: Params) -> int:
    return params["lanes"] * launching.run_length(problem)


def _shared_bytes(problem: Matmul, params: Params) -> int:
    return 4 * params["warps"] * problem.m * _columns(problem, params)


def why_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    depth = 32 * params["warps"] // params["lanes"] * params["unroll"]
    if depth > max(problem.k, 16):
        return "some threads would have no row to read"
    registers = 28 + problem.m * launching.run_length(problem) + 5 * params["unroll"]
    blocks = cdiv(problem.n, _columns(problem, params))
    return launching.block_illegal(
        backend, blocks, 32 * params["warps"], registers, _shared_bytes(problem, params)
    )


def first_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    # The widest tile that still gives every multiprocessor a block.
    share = problem.n // launching.run_length(problem) // max(1, backend.device.cores * 3 // 4)
    widest = max((lanes for lanes in _LANES if lanes <= share), default=_LANES[0])
    for warps, unroll in ((16, 4), (8, 8), (8, 4), (8, 2), (4, 2), (4, 1)):
        yield {"lanes": widest, "warps": warps, "unroll": unroll}


def plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    named = {**params, "tokens": problem.m}
    threads, shared = 32 * params["warps"], _shared_bytes(problem, params)
    kernel = launching.build(problem, backend, _SOURCE, named, threads, shared)
    return launching.single_launch(problem, kernel, _columns(problem, params), problem.m)


FAMILY = Family(
    "cuda_gemv_nn",
    frozenset({Region.GEMV, Region.SKINNY}),
    {"lanes": _LANES, "warps": (4, 8, 16, 32), "unroll": (1, 2, 4, 8)},
    why_unsupported,
    plan,
    why_illegal,
    first_guesses,
    sources=(_SOURCE,),
    operation="matmul",
    features=launching.EPILOGUES,
)
