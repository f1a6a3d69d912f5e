"""Rules for a router: its gates, top-k and scores, with its norm and product or without."""

from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from autotune.backends.backend import Shape
from autotune.compiler import graph as graphs
from autotune.compiler import patterns, products
from autotune.compiler.graph import Graph, Node
from autotune.compiler.intercept import GATHERS, ROWS, TAKE
from autotune.compiler.rule import Fusion, outline, placeholders
from autotune.errors import AutotuneError
from autotune.ops.formats import DTYPE_NAMES
from autotune.ops.router import expression
from autotune.ops.router.operands import Operands, matches
from autotune.ops.router.problem import Router

# Some of a `Router`'s fields.
Fields = dict[str, Any]
# More steps than dropping groups takes, so that a comparison never walks a whole model.
_DROPPING_DEPTH = 12


class _Gating(NamedTuple):
    logits: Node
    fields: Fields
    correction: mx.array | None = None


def fusions(graph: Graph) -> Iterator[Fusion]:
    """Only where the indices go straight to an expert product. MLX would sort for any other use."""
    routed = {site.operands.get("rhs_indices") for site in graph.sites if site.function in GATHERS}
    chosen = [taken for taken in graph.results(TAKE) if taken.inputs[-1] in routed]
    by_result = products.by_result(graph) if chosen else {}
    for (logits, fields, correction), outputs in filter(None, map(_choice, chosen)):
        product = by_result.get(logits)
        norm = product.x.site if product and product.x.kind == "rms_norm" else None
        if product and norm and product.layout == "nt":
            x, weight = norm.operands["x"], product.weight
            operands = Operands(x, (weight,), norm.fixed.get("weight"), correction)
            more = {"k": x.shape[-1], "quantization": product.packing, "norm": norm.settings["eps"]}
            more["bias"] = weight.bias is not None
            # The normed rows are an output, since the experts read them too.
            yield from _fusion(operands, fields | more, (*outputs, product.x, logits), product.call)
        yield from _fusion(Operands(logits, correction=correction), fields, outputs)


def _fusion(
    operands: Operands, fields: Fields, outputs: tuple[Node, ...], *replaces: Node
) -> Iterator[Fusion]:
    if problem := _posed(outline(operands), outputs[1].dtype, **fields):
        yield Fusion(problem, tuple(operands.arrays), outputs, frozenset({*outputs, *replaces}))


@lru_cache(64)
def _posed(outlined: Operands, score_dtype: mx.Dtype, **fields: Any) -> Router | None:
    operands = placeholders(outlined)
    try:
        problem = Router(operands.tokens, dtype=DTYPE_NAMES.get(operands.x.dtype, ""), **fields)
    except AutotuneError:
        return None
    fits = DTYPE_NAMES.get(score_dtype) == problem.score_dtype and matches(problem, operands)
    return problem if fits else None


def _choice(taken: Node) -> tuple[_Gating, tuple[Node, Node]] | None:
    """The router's logits, with all the fields of its choice; then its indices and its scores."""
    gates, indices = taken.inputs[0], taken.inputs[-1]
    along_last = taken.site and taken.site.settings.get("axis") in (-1, len(gates.shape) - 1)
    # Any other reader would be given stock's indices, which a near tie could make differ.
    seen = all(reader and reader.kind in (TAKE, ROWS, *GATHERS) for reader in indices.readers)
    if not (along_last and seen and (top := _top_k(indices)) and (scored := _scores(taken))):
        return None
    (ranked, largest_first), (scores, scoring) = top, scored
    if (gating := _gating(gates, ranked)) is None:
        return None
    sizes = {"experts": gates.shape[-1], "top_k": indices.shape[-1], "largest_first": largest_first}
    return gating._replace(fields=sizes | scoring | gating.fields), (indices, scores)


def _top_k(indices: Node) -> tuple[Node, bool] | None:
    """If the indices are a top-k: of what, and whether the largest come first."""
    if indices.kind != "Slice" or (partition := indices.inputs[0]).kind != "ArgPartition":
        return None
    source, k = partition.inputs[0], indices.shape[-1]
    (*leading, experts), negated = source.shape, source.kind == "Negative"
    first, kth = (0, k - 1) if negated else (experts - k, experts - k)
    window = [(*[0] * len(leading), first), (*leading, first + k), (1,) * len(source.shape)]
    cut = [*map(tuple, indices.arguments)] == window
    parted = list(partition.arguments) == [kth, len(leading)]
    return (source.inputs[0] if negated else source, negated) if cut and parted else None


def _gating(gates: Node, ranked: Node) -> _Gating | None:
    """Where the gates come from, as far back as an intercepted call gives the logits."""
    source = gates.inputs[0] if gates.inputs else None
    if ranked is gates:
        # Summed in half precision, a softmax would make other ties than ours does.
        precise = gates.dtype == mx.float32 or gates.arguments == [True]
        if gates.kind == "Softmax" and precise and source and source.site:
            return _Gating(source, {"gating": "softmax"})
        return _Gating(gates, {})
    if gates.kind != "Sigmoid" or source is None:
        return None
    logits = source.inputs[0] if source.kind == "AsType" else source
    corrected, groups = _grouped(ranked)
    site = corrected.site if corrected.kind == "Add" else None
    if not (site and logits.site and gates in site.operands.values() and site.fixed):
        return None
    [correction] = site.fixed.values()
    return _Gating(logits, {"gating": "sigmoid", **groups}, correction)


def _grouped(ranked: Node) -> tuple[Node, Fields]:
    """The corrected gates, from before any of their groups were dropped."""
    if ranked.kind == "Flatten" and (scatter := ranked.inputs[0]).kind == "ScatterAxis":
        split, lowest, _ = scatter.inputs
        if split.kind == "Unflatten" and split.shape[:-2] == ranked.shape[:-1]:
            source, groups, dropped = split.inputs[0], split.shape[-2], lowest.shape[-2]
            sound = split.shape[-1] > 1 and dropped < groups
            if sound and _derivation(ranked, source) == _dropping(source.shape, groups, dropped):
                return source, {"groups": groups, "dropped": dropped}
    return ranked, {}


@cache
def _dropping(shape: Shape, groups: int, dropped: int) -> object:
    traced = graphs.trace(
        lambda corrected: [expression.without_groups(corrected, groups, dropped)], [mx.zeros(shape)]
    )
    return _derivation(traced.outputs[0], traced.inputs[0])


def _derivation(node: Node, source: Node, depth: int = _DROPPING_DEPTH) -> object:
    """How the node comes from `source`, as a value to compare."""
    if node is source or node.fixed or not depth:
        return node is source, patterns.number(node)
    inputs = [_derivation(each, source, depth - 1) for each in node.inputs]
    return node.kind, node.arguments, node.dtype, inputs


def _scores(taken: Node) -> tuple[Node, Fields] | None:
    """What the chosen gates become, once that has an axis for the columns, and how."""
    scores, fields = _over_their_sum(taken) or (taken, {})
    if softmax := patterns.only_readers(taken, "Softmax"):
        scores, fields = softmax[0], {"scoring": "softmax"}
    if scaled := _with_number(scores, "Multiply"):
        scores, fields = scaled[0], {**fields, "factor": scaled[1]}
    columns = patterns.only_readers(scores, "ExpandDims")
    return (columns[0], fields) if columns and columns[0].shape == (*taken.shape, 1) else None


def _over_their_sum(taken: Node) -> tuple[Node, Fields] | None:
    readers = {reader.kind: reader for reader in taken.readers if reader}
    if len(taken.readers) != 2 or readers.keys() != {"Reduce", "Divide"}:
        return None
    total, guard = _with_number(readers["Reduce"], "Add") or (readers["Reduce"], 0.0)
    above, below = readers["Divide"].inputs
    below = below.inputs[0] if below.kind == "Broadcast" else below
    if above is taken and below is total and patterns.sums_along(readers["Reduce"], -1):
        return readers["Divide"], {"scoring": "normalized", "guard": guard}
    return None


def _with_number(node: Node, kind: str) -> tuple[Node, float] | None:
    """If the node's one reader adds a number or multiplies by one: that reader, and the number."""
    for reader in patterns.only_readers(node, kind) or ():
        numbers = [patterns.number(other) for other in reader.inputs if other is not node]
        if len(numbers) == 1 and numbers[0] is not None:
            # The shortest text that gives this float32, which is how the model wrote it.
            return reader, float(str(np.float32(numbers[0])))
    return None
