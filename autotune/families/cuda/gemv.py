"""Searches two GEMVs in float32 arithmetic: NxK weights in any format, and dense KxN."""

from collections.abc import Iterator

from autotune.backends.backend import Backend
from autotune.families.cuda import launching
from autotune.families.family import Family, Params, Plan
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import LARGEST_EXACT_M, Region
from autotune.ops.problem import cdiv

_NT_SOURCE = "cuda/gemv.cu"


def _nt_unsupported(problem: Matmul, backend: Backend) -> str | None:
    # In half precision the tensor cores do eight tokens for the price of one.
    most = LARGEST_EXACT_M if problem.dtype == "float32" else 4
    if problem.m > most:
        return f"it covers M up to {most} in {problem.dtype}"
    return launching.why_unsupported(problem, backend, "nt")


def _rows(params: Params) -> int:
    return 2 * params["pairs"] * params["wn"]


def _nt_shared_bytes(problem: Matmul, params: Params) -> int:
    return 4 * params["wk"] * problem.m * _rows(params)


def _nt_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    depth = 32 * params["wk"] * params["unroll"] * launching.run_length(problem)
    if params["wk"] * params["unroll"] > 1 and 4 * problem.k < 3 * cdiv(problem.k, depth) * depth:
        return "over a quarter of the lanes' turns along K would be empty"
    rows = 2 * params["pairs"]
    if rows * params["unroll"] * launching.run_length(problem) * problem.m > 2048:
        return "the unrolled loop would not fit in the instruction cache"
    registers = 32 + rows * (problem.m + params["unroll"] * launching.run_registers(problem))
    blocks, threads = launching.tile_count(problem, _rows(params)), 32 * params["wk"] * params["wn"]
    return launching.block_illegal(
        backend, blocks, threads, registers, _nt_shared_bytes(problem, params)
    )


def _nt_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    for wk, wn, unroll in ((4, 1, 2), (1, 4, 4), (2, 2, 1), (1, 4, 1)):
        yield {"pairs": 1 if problem.m == 1 else 2, "wk": wk, "wn": wn, "unroll": unroll}


def _nt_plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    named = {**params, "tokens": problem.m}
    threads, shared = 32 * params["wk"] * params["wn"], _nt_shared_bytes(problem, params)
    kernel = launching.build(problem, backend, _NT_SOURCE, named, threads, shared)
    return launching.single_launch(problem, kernel, _rows(params), problem.m)


NT = Family(
    "cuda_gemv",
    frozenset({Region.GEMV}),
    {"pairs": (1, 2, 4), "wk": (1, 2, 4, 8), "wn": (1, 2, 4), "unroll": (1, 2, 4, 8)},
    _nt_unsupported,
    _nt_plan,
    _nt_illegal,
    _nt_guesses,
    sources=(_NT_SOURCE,),
    operation="matmul",
    features=launching.EPILOGUES,
)


_NN_SOURCE = "cuda/gemv_nn.cu"
# Two lanes fill a 32-byte sector, the least that memory delivers.
_LANES = (2, 4, 8, 16, 32)


def _nn_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.m > LARGEST_EXACT_M:
        return f"it covers M up to {LARGEST_EXACT_M}"
    if problem.quantization:
        return "it covers dense weights only"
    return launching.why_unsupported(problem, backend, "nn")


def _columns(problem: Matmul, params: Params) -> int:
    return params["lanes"] * launching.run_length(problem)


def _nn_shared_bytes(problem: Matmul, params: Params) -> int:
    return 4 * params["warps"] * problem.m * _columns(problem, params)


def _nn_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    depth = 32 * params["warps"] // params["lanes"] * params["unroll"]
    if depth > max(problem.k, 16):
        return "some threads would have no row to read"
    registers = 28 + problem.m * launching.run_length(problem) + 5 * params["unroll"]
    blocks = cdiv(problem.n, _columns(problem, params))
    return launching.block_illegal(
        backend, blocks, 32 * params["warps"], registers, _nn_shared_bytes(problem, params)
    )


def _nn_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    # The widest tile that still gives every multiprocessor a block.
    share = problem.n // launching.run_length(problem) // max(1, backend.device.cores * 3 // 4)
    widest = max((lanes for lanes in _LANES if lanes <= share), default=_LANES[0])
    for warps, unroll in ((16, 4), (8, 8), (8, 4), (8, 2), (4, 2), (4, 1)):
        yield {"lanes": widest, "warps": warps, "unroll": unroll}


def _nn_plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    named = {**params, "tokens": problem.m}
    threads, shared = 32 * params["warps"], _nn_shared_bytes(problem, params)
    kernel = launching.build(problem, backend, _NN_SOURCE, named, threads, shared)
    return launching.single_launch(problem, kernel, _columns(problem, params), problem.m)


NN = Family(
    "cuda_gemv_nn",
    frozenset({Region.GEMV, Region.SKINNY}),
    {"lanes": _LANES, "warps": (4, 8, 16, 32), "unroll": (1, 2, 4, 8)},
    _nn_unsupported,
    _nn_plan,
    _nn_illegal,
    _nn_guesses,
    sources=(_NN_SOURCE,),
    operation="matmul",
    features=launching.EPILOGUES,
)
