"""Searches a GEMM on (high, low) pairs of float32, in compensated arithmetic."""

from collections.abc import Iterator

from autotune.backends.backend import Backend
from autotune.families.cuda import launching
from autotune.families.family import Family, Params, Plan
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region
from autotune.ops.problem import cdiv

_SOURCE = "cuda/extended.cu"
_SIDE = 16


def why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    return launching.why_unsupported(problem, backend, "nn", extended=True)


def _shared_bytes(params: Params) -> int:
    return 8 * params["bk"] * (_SIDE * (params["tm"] + params["tn"]) + 1)


def why_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    blocks = cdiv(problem.m, _SIDE * params["tm"]) * cdiv(problem.n, _SIDE * params["tn"])
    registers = 40 + 2 * params["tm"] * params["tn"]
    return launching.block_illegal(backend, blocks, _SIDE**2, registers, _shared_bytes(params))


def first_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    return ({"tm": side, "tn": side, "bk": 16} for side in (4, 2, 1))


def plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    kernel = launching.build(problem, backend, _SOURCE, params, _SIDE**2, _shared_bytes(params))
    return launching.single_launch(problem, kernel, _SIDE * params["tn"], _SIDE * params["tm"])


FAMILY = Family(
    "cuda_extended",
    frozenset(Region),
    {"tm": (1, 2, 4), "tn": (1, 2, 4), "bk": (16, 32)},
    why_unsupported,
    plan,
    why_illegal,
    first_guesses,
    sources=(_SOURCE,),
    operation="matmul",
)
