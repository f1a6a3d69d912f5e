"""The rule for a router: the top-k of its gates, and the scores that weigh its experts."""

from collections.abc import Iterator
from math import prod

from autotune.errors import AutotuneError
from autotune.ops.formats import DTYPE_NAMES
from autotune.ops.router.problem import Router
from autotune.replay.fusion import patterns
from autotune.replay.fusion.graph import Graph, Node
from autotune.replay.fusion.intercept import GATHERS, TAKE
from autotune.replay.fusion.rule import Fusion


def fusions(graph: Graph) -> Iterator[Fusion]:
    """Only where the indices go straight to an expert product. MLX would sort for any other use."""
    routed = {site.operands.get("rhs_indices") for site in graph.sites if site.function in GATHERS}
    for taken in graph.results(TAKE):
        gates, indices = taken.inputs[0], taken.inputs[-1]
        along_last = taken.site and taken.site.settings.get("axis") in (-1, len(gates.shape) - 1)
        if not along_last or indices not in routed:
            continue
        largest_first, scored = _order(gates, indices), _scores(taken)
        if largest_first is None or scored is None:
            continue
        (*tokens, experts), dtype = gates.shape, DTYPE_NAMES.get(gates.dtype, "")
        try:
            problem = Router(
                prod(tokens), experts, indices.shape[-1], dtype, scored[0], largest_first
            )
        except AutotuneError:
            continue
        yield Fusion(problem, (gates,), (indices, scored[1]), frozenset({indices, scored[1]}))


def _order(gates: Node, indices: Node) -> bool | None:
    """If the indices are the gates' top-k, whether the largest come first."""
    if indices.kind != "Slice" or (partition := indices.inputs[0]).kind != "ArgPartition":
        return None
    *leading, experts = gates.shape
    source, k = partition.inputs[0], indices.shape[-1]
    negated = source.kind == "Negative" and source.inputs == (gates,)
    first, kth = (0, k - 1) if negated else (experts - k, experts - k)
    window = [(*[0] * len(leading), first), (*leading, first + k), (1,) * len(gates.shape)]
    cut = [*map(tuple, indices.arguments)] == window
    parted = list(partition.arguments) == [kth, len(leading)]
    return negated if cut and parted and (negated or source is gates) else None


def _scores(taken: Node) -> tuple[str, Node] | None:
    """What is done to the chosen gates, and the result, once it has an axis for the columns."""
    scoring, scores = "plain", taken
    if softmax := patterns.only_readers(taken, "Softmax"):
        scoring, scores = "softmax", softmax[0]
    elif normalized := _over_their_sum(taken):
        scoring, scores = "normalized", normalized
    columns = patterns.only_readers(scores, "ExpandDims")
    return (scoring, columns[0]) if columns and columns[0].shape == (*taken.shape, 1) else None


def _over_their_sum(taken: Node) -> Node | None:
    readers = {reader.kind: reader for reader in taken.readers if reader}
    if len(taken.readers) != 2 or readers.keys() != {"Reduce", "Divide"}:
        return None
    above, below = readers["Divide"].inputs
    total = below.inputs[0] if below.kind == "Broadcast" else below
    summed = total is readers["Reduce"] and patterns.sums_along(total, -1)
    return readers["Divide"] if above is taken and summed else None
