"""Few tokens for each weight of a batch, such as the per-head products of latent attention."""

from collections.abc import Iterable

from autotune.backends.backend import Backend
from autotune.families.cuda import batching, launching, streaming
from autotune.families.family import Family, Params, Plan
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region
from autotune.ops.problem import cdiv

_SOURCE = "cuda/batch_skinny.cu"
# Past four tiles of 8 tokens, re-reading x through L1 costs more than staging it.
_MOST_TOKENS = 32


def why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    too_many = f"it covers M up to {_MOST_TOKENS}" if problem.m > _MOST_TOKENS else None
    return batching.why_unsupported(problem, backend) or too_many


def _block(problem: Matmul, params: Params) -> tuple[int, int, int]:
    """Its warps, its columns, and its bytes of shared memory."""
    warps = params["warps"] * params["wn"]
    shared = streaming.sum_bytes(params, warps if params["warps"] > 1 else 0, cdiv(problem.m, 8))
    return warps, 16 * params["tiles"] * params["wn"], shared


def why_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    warps, columns, shared = _block(problem, params)
    return streaming.why_illegal(problem, params, backend, warps, cdiv(problem.n, columns), shared)


def first_guesses(problem: Matmul, backend: Backend) -> Iterable[Params]:
    return streaming.first_guesses(problem, problem.batch, backend)


def plan(problem: Matmul, params: Params, backend: Backend) -> Plan:
    warps, columns, shared = _block(problem, params)
    named = streaming.constants(params, warps, cdiv(problem.m, 8))
    kernel = launching.build(problem, backend, _SOURCE, named, 32 * warps, shared)
    return batching.plan(problem, kernel, columns, _MOST_TOKENS)


FAMILY = Family(
    "cuda_batch_skinny",
    frozenset({Region.GEMV, Region.SKINNY}),
    streaming.SPACE,
    why_unsupported,
    plan,
    why_illegal,
    first_guesses,
    sources=(_SOURCE,),
    operation="matmul",
    features=launching.EPILOGUES,
)
