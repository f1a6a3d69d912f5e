"""Up to 16 tokens times NxK weights in float32 arithmetic, for every dtype and format."""

from collections.abc import Iterator

from autotune.backends.backend import Backend
from autotune.families.cuda import launching
from autotune.families.family import Family, Params, Plan
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import LARGEST_EXACT_M, Region
from autotune.ops.problem import cdiv

_SOURCE = "cuda/gemv.cu"


def why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    # In half precision the tensor cores do eight tokens for the price of one.
    most = LARGEST_EXACT_M if problem.dtype == "float32" else 4
    if problem.m > most:
        return f"it covers M up to {most} in {problem.dtype}"
    return launching.why_unsupported(problem, backend, "nt")


def _rows(params: Params) -> int:
    return 2 * params["pairs"] * params["wn"]


def _shared_bytes(problem: Matmul, params: Params) -> int:
    return 4 * params["wk"] * problem.m * _rows(params)


def why_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    depth = 32 * params["wk"] * params["unroll"] * launching.run_length(problem)
    if params["wk"] * params["unroll"] > 1 and 4 * problem.k < 3 * cdiv(problem.k, depth) * depth:
        return "over a quarter of the lanes' turns along K would be empty"
    rows = 2 * params["pairs"]
    if rows * params["unroll"] * launching.run_length(problem) * problem.m > 2048:
        return "the unrolled loop would not fit in the instruction cache"
    registers = 32 + rows * (problem.m + params["unroll"] * launching.run_registers(problem))
    blocks, threads = launching.tile_count(problem, _rows(params)), 32 * params["wk"] * params["wn"]
    return launching.block_illegal(
        backend, blocks, threads, registers, _shared_bytes(problem, params)
    )


def first_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    for wk, wn, unroll in ((4, 1, 2), (1, 4, 4), (2, 2, 1), (1, 4, 1)):
        yield {"pairs": 1 if problem.m == 1 else 2, "wk": wk, "wn": wn, "unroll": unroll}


def plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    named = {**params, "tokens": problem.m}
    threads, shared = 32 * params["wk"] * params["wn"], _shared_bytes(problem, params)
    kernel = launching.build(problem, backend, _SOURCE, named, threads, shared)
    return launching.single_launch(problem, kernel, _rows(params), problem.m)


FAMILY = Family(
    "cuda_gemv",
    frozenset({Region.GEMV}),
    {"pairs": (1, 2, 4), "wk": (1, 2, 4, 8), "wn": (1, 2, 4), "unroll": (1, 2, 4, 8)},
    why_unsupported,
    plan,
    why_illegal,
    first_guesses,
    sources=(_SOURCE,),
    operation="matmul",
    features=launching.EPILOGUES,
)
