"""Gives the limits and constants that the router kernels of every back end share."""

from autotune.ops.router.problem import Router

# Each gate is compared with every other, and on CUDA has a thread of its own.
_MOST_EXPERTS = 1024
_MOST_TOKENS = 2**20
# One core reads the whole weight for each token. Past these, the launches that it saves are less.
_MOST_WEIGHT_BYTES, _MOST_PRODUCT_TOKENS = 2**21, 32
# A normed row is kept in the core's own memory, and read in whole runs.
_MOST_ROW_BYTES, _RUN = 2**14, 32


def why_unsupported(problem: Router) -> str | None:
    if problem.experts > _MOST_EXPERTS or problem.tokens > _MOST_TOKENS:
        return f"it covers up to {_MOST_EXPERTS} experts and {_MOST_TOKENS} tokens"
    return None


def product_unsupported(problem: Router) -> str | None:
    if not problem.k:
        return "it serves a router with its product"
    if problem.weight_bytes > _MOST_WEIGHT_BYTES or problem.tokens > _MOST_PRODUCT_TOKENS:
        return f"it covers up to {_MOST_PRODUCT_TOKENS} tokens, and weights of up to 2 MiB"
    if problem.k % _RUN or problem.k * problem.product.item_bytes > _MOST_ROW_BYTES:
        return f"K must be a multiple of {_RUN}, and a row at most 16 KiB"
    return why_unsupported(problem)


def constants(problem: Router) -> dict[str, int]:
    return {
        "EXPERTS": problem.experts,
        "TOP_K": problem.top_k,
        "LARGEST_FIRST": problem.largest_first,
        "SOFTMAX_GATES": problem.gating == "softmax",
        "CORRECTED": problem.corrected,
        "GROUPS": problem.groups,
        "DROPPED": problem.dropped,
        "SOFTMAX": problem.scoring == "softmax",
        "DIVIDED": problem.scoring != "plain",
    }
