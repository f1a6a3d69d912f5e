"""What the router kernels of every back end share."""

from autotune.ops.router.problem import Router

# Each gate is compared with every other, and on CUDA has a thread of its own.
_MOST_EXPERTS = 1024
_MOST_TOKENS = 2**20


def refusal(problem: Router) -> str | None:
    if problem.experts > _MOST_EXPERTS or problem.tokens > _MOST_TOKENS:
        return f"it covers up to {_MOST_EXPERTS} experts and {_MOST_TOKENS} tokens"
    return None


def constants(problem: Router) -> dict[str, int]:
    return {
        "EXPERTS": problem.experts,
        "TOP_K": problem.top_k,
        "LARGEST_FIRST": problem.largest_first,
        "SOFTMAX": problem.scoring == "softmax",
        "DIVIDED": problem.scoring != "plain",
    }
