"""Applies top-p, min-p and top-k in two launches, where stock sorts the vocabulary for each."""

from autotune.backends import metal, sources
from autotune.backends.backend import Backend
from autotune.families import sampling
from autotune.families.family import Family, Params, Plan
from autotune.ops.sampling.problem import Sampling

_HEADER = "metal/sampling.metal"
_SUMMARIZE, _FILTER = "metal/sampling_summarize.metal", "metal/sampling_filter.metal"


def plan(problem: Sampling, params: Params, backend: Backend) -> Plan:
    def build(body: str, warps: int, inputs: tuple[str, ...], output: str) -> metal.Kernel:
        constants = sampling.constants(problem, warps) | {"SIMDGROUPS": warps}
        known = metal.declarations({"T": metal.TYPES[problem.dtype]}, constants)
        names = ("logprobs", *inputs), [output]
        return metal.build(backend, _HEADER, known, sources.read(body), *names, 32 * warps)

    return sampling.plan(
        problem,
        params,
        build(_SUMMARIZE, sampling.SUMMARY_WARPS, (), "summaries"),
        build(_FILTER, params["warps"], ("summaries", "top_p", "log_min_p", "top_k"), "out"),
    )


FAMILY = Family(
    "metal_sampling",
    frozenset(),
    sampling.SPACE,
    sampling.why_unsupported,
    plan,
    first_guesses=sampling.first_guesses,
    sources=(_HEADER, _SUMMARIZE, _FILTER),
    operation="sampling",
)
