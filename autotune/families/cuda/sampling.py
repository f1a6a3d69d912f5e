"""Applies top-p, min-p and top-k in two launches, where stock sorts the vocabulary for each."""

from autotune.backends import cuda
from autotune.backends.backend import Backend
from autotune.families import sampling
from autotune.families.cuda import launching
from autotune.families.family import Family, Params, Plan
from autotune.ops.sampling.problem import Sampling

_SOURCE = "cuda/sampling.cu"


def why_unsupported(problem: Sampling, backend: Backend) -> str | None:
    return launching.card_unsupported(backend) or sampling.why_unsupported(problem, backend)


def plan(problem: Sampling, params: Params, backend: Backend) -> Plan:
    def build(warps: int, summarize: bool) -> cuda.Kernel:
        constants = launching.element_constants(problem.dtype) | sampling.constants(problem, warps)
        constants |= {"WARPS": warps, "SUMMARIZE": summarize}
        shared = 0 if summarize else sampling.shared_bytes(problem, warps)
        return cuda.build(backend, _SOURCE, constants, 32 * warps, shared)

    kernels = build(sampling.SUMMARY_WARPS, True), build(params["warps"], False)
    return sampling.plan(problem, params, *kernels)


FAMILY = Family(
    "cuda_sampling",
    frozenset(),
    sampling.SPACE,
    why_unsupported,
    plan,
    first_guesses=sampling.first_guesses,
    sources=(_SOURCE,),
    operation="sampling",
)
