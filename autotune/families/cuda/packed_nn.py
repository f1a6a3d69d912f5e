"""Quantized weights with `transpose=False`, as in a gradient, on the tensor cores.

Parameters:
    bm: A block's tokens.
    warps, wn: Warps that share K, and such teams side by side, each with 64 columns.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from autotune.backends.backend import Backend
from autotune.families.cuda import batching, launching
from autotune.families.family import Family, Params, Plan
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region

_SOURCE = "cuda/packed_nn.cu"
_COLUMNS, _DEPTH = 64, 32
_SPACE = {"bm": (8, 16, 32, 64), "warps": (1, 2, 4, 8, 16), "wn": (1, 2, 4)}


def why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.quantization is None or problem.layout != "nn":
        return "it serves quantized weights with transpose=False"
    # The same matrix, as a forward product reads it.
    forward = replace(problem, n=problem.k, k=problem.n, layout="nt", batch=1)
    return batching.size_unsupported(problem) or launching.tensor_core_unsupported(forward, backend)


def _threads(params: Params) -> int:
    return 32 * params["warps"] * params["wn"]


def _shared_bytes(params: Params) -> int:
    """The float32 sums of warps that share K."""
    return 4 * params["bm"] * _COLUMNS * _threads(params) // 32 if params["warps"] > 1 else 0


def _blocks(problem: Matmul, params: Params) -> int:
    return batching.blocks(problem, _COLUMNS * params["wn"], params["bm"])


def why_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    bm = params["bm"]
    if not min(problem.m // 4, 32) <= bm < max(2 * problem.m, 16):
        return "the tile's height does not suit M"
    if _DEPTH * params["warps"] >= max(2 * problem.k, 2 * _DEPTH):
        return "half of the warps would have no turn along K"
    if _COLUMNS * params["wn"] >= max(2 * problem.n, 2 * _COLUMNS):
        return "half of the block would lie past N"
    # Two registers of sums and half of one of x for each token, and a step's weights twice over.
    registers = 88 + 5 * bm // 2
    blocks, shared = _blocks(problem, params), _shared_bytes(params)
    return launching.block_illegal(backend, blocks, _threads(params), registers, shared)


def first_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    """The tallest tiles first, each with as few warps along K as fill the card."""

    def rank(params: Params) -> tuple[float, ...]:
        warps = problem.batch * _blocks(problem, params) * _threads(params) / 32
        fill = min(1, warps / (12 * backend.device.cores))
        return -fill * min(params["bm"], problem.m) ** 0.5, params["warps"], -params["wn"]

    points = (dict(zip(_SPACE, values, strict=True)) for values in product(*_SPACE.values()))
    return iter(sorted((p for p in points if not why_illegal(problem, p, backend)), key=rank)[:6])


def plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    named = {**params, "token_tiles": params["bm"] // 8, "columns": problem.n}
    threads, shared = _threads(params), _shared_bytes(params)
    kernel = launching.build(problem, backend, _SOURCE, named, threads, shared)
    return batching.plan(problem, kernel, _COLUMNS * params["wn"], params["bm"])


FAMILY = Family(
    "cuda_packed_nn",
    frozenset({Region.GEMV, Region.SKINNY, Region.SPLIT_K, Region.STEEL}),
    _SPACE,
    why_unsupported,
    plan,
    why_illegal,
    first_guesses,
    sources=(_SOURCE,),
    operation="matmul",
    features=launching.EPILOGUES,
)
