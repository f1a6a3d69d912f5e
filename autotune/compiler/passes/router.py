"""Rules for a router: its gates, top-k and scores, with its norm and product or without."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from autotune.compiler.graph import Graph, Node, call
from autotune.compiler.passes import products, rules
from autotune.compiler.passes.products import Product
from autotune.compiler.passes.unsorting import GATHERS
from autotune.ops.formats import DTYPE_NAMES
from autotune.ops.router import expression
from autotune.ops.router.operands import Operands
from autotune.ops.router.operation import OPERATION
from autotune.ops.router.problem import Router

# Some of a `Router`'s fields.
Fields = dict[str, Any]


class _Gating(NamedTuple):
    """Where a router's gates come from.

    Attributes:
        correction: What is added to the gates before they are ranked.
    """

    logits: Node
    fields: Fields
    correction: Node | None = None


def fusions(graph: Graph) -> Iterator[rules.Fusion]:
    """Only where the indices go straight to an expert product. MLX would sort for any other use."""
    routed = {node.inputs[-1] for node in graph.of_kind(*GATHERS)}
    for taken in graph.of_kind("GatherAxis") if routed else ():
        if taken.inputs[1] in routed:
            yield from _fusions(graph, taken)


def _fusions(graph: Graph, taken: Node) -> Iterator[rules.Fusion]:
    gates, indices = taken.inputs
    # Any other reader would be given our indices, which a near tie can make differ from stock's.
    known = all(r and r.kind in ("GatherAxis", "Gather", *GATHERS) for r in graph.readers[indices])
    top, scored = _top_k(indices), _scores(graph, taken)
    if not (known and top and scored and taken.arguments[0] == len(gates.shape) - 1):
        return
    (ranked, largest_first), (scores, scoring, scales) = top, scored
    if (gating := _gating(gates, ranked)) is None:
        return
    logits, correction = gating.logits, gating.correction
    fields = {"experts": gates.shape[-1], "top_k": indices.shape[-1], **scoring, **gating.fields}
    fields |= {"largest_first": largest_first, "score_dtype": scores.dtype}
    # Ties and the order of the choices are free, so what is compared is how the chosen ones rank.
    compared = {indices: call("ranks", _ranks, taken, ranked=ranked, indices=indices)}
    product = products.by_result(graph).get(logits)
    if product and product.layout == "nt":
        fused: Fields = {"k": product.x.shape[-1], "quantization": product.packing, **fields}
        fused["bias"] = product.weight.bias is not None
        for group in _with_shared_gate(graph, product):
            # The normed rows are an output, since the experts read them too.
            outputs = indices, scores, product.x, *(each.result for each in group)
            weights, calls = tuple(each.weight for each in group), [each.call for each in group]
            for x, weight, eps, offset in rules.norms(product.x):
                operands = Operands._make([x, weights, weight, correction, scales])
                more: Fields = {"norm": eps, "unit_offset": offset, "shared_gate": len(group) > 1}
                yield rules.Fusion(_read, operands, outputs, calls, compared, **fused, **more)
    operands = Operands._make([logits, (), None, correction, scales])
    yield rules.Fusion(_read, operands, (indices, scores), (), compared, **fields)


def _with_shared_gate(graph: Graph, product: Product) -> Iterator[list[Product]]:
    """Yield the router's product with any like it that gives one number a row, and then alone."""
    for other in products.by_result(graph).values():
        if other.result.shape[-1] == 1 and other.kind == product.kind and other is not product:
            yield [product, other]
    yield [product]


def _ranks(ranked: mx.array, indices: mx.array) -> mx.array:
    return mx.sort(mx.take_along_axis(ranked, indices, -1), -1)


def _read(operands: Operands, score_dtype: mx.Dtype, **fields: Any) -> Router | None:
    problem = Router(operands.tokens, dtype=DTYPE_NAMES.get(operands.x.dtype, ""), **fields)
    fits = DTYPE_NAMES.get(score_dtype) == problem.score_dtype
    return problem if fits and OPERATION.matches(problem, operands) else None


def _top_k(indices: Node) -> tuple[Node, bool] | None:
    """If the indices are a top-k, say of what, and whether the largest come first."""
    if indices.kind != "Slice" or (partition := indices.inputs[0]).kind != "ArgPartition":
        return None
    source, k = partition.inputs[0], indices.shape[-1]
    (*leading, experts), negated = source.shape, source.kind == "Negative"
    first, kth = (0, k - 1) if negated else (experts - k, experts - k)
    window = ((*[0] * len(leading), first), (*leading, first + k), (1,) * len(source.shape))
    fits = indices.arguments == window and partition.arguments == (kth, len(leading))
    return (source.inputs[0] if negated else source, negated) if fits else None


def _gating(gates: Node, ranked: Node) -> _Gating | None:
    if ranked is gates:
        # Summed in half precision, a softmax would make other ties than ours does.
        if gates.kind == "Softmax" and (gates.dtype == mx.float32 or gates.arguments[0]):
            return _Gating(gates.inputs[0], {"gating": "softmax"})
        return _Gating(gates, {})
    corrected, groups = _grouped(ranked)
    if gates.kind != "Sigmoid" or corrected.kind != "Add" or gates not in corrected.inputs:
        return None
    source, correction = gates.inputs[0], corrected.inputs[corrected.inputs[0] is gates]
    logits = source.inputs[0] if source.kind == "AsType" else source
    return _Gating(logits, {"gating": "sigmoid", **groups}, _uncast(correction))


def _uncast(node: Node) -> Node:
    """The kernels widen a correction themselves."""
    return node.inputs[0] if node.kind == "AsType" else node


def _grouped(ranked: Node) -> tuple[Node, Fields]:
    """Give the corrected gates from before any of their groups were dropped."""
    if ranked.kind == "Reshape" and (scatter := ranked.inputs[0]).kind == "ScatterAxis":
        split, lowest, _ = scatter.inputs
        if split.shape[:-2] == ranked.shape[:-1] and split.shape[-1] > 1:
            groups, dropped = split.shape[-2], lowest.shape[-2]
            formula = expression.without_groups, ranked.dtype, ranked.shape, groups, dropped
            pattern = rules.captured(*formula) if dropped < groups else None
            if pattern and (pairs := rules.paired(pattern.outputs[0], ranked, {})):
                return pairs[pattern.inputs[0]], {"groups": groups, "dropped": dropped}
    return ranked, {}


def _scores(graph: Graph, taken: Node) -> tuple[Node, Fields, Node | None] | None:
    """Give what the chosen gates become, with an axis for the columns, how, and any scales."""
    scores, fields = _over_their_sum(graph, taken) or (taken, {})
    if softmax := rules.only_readers(graph, taken, "Softmax"):
        scores, fields = softmax[0], {"scoring": "softmax"}
    if scaled := _with_number(graph, scores, "Multiply"):
        scores, fields = scaled[0], {**fields, "factor": scaled[1]}
    scales = None
    if (found := rules.combined(graph, scores, "Multiply")) and rules.takes_rows(
        found[1], taken.inputs[1]
    ):
        scores, fields, scales = found[0], {**fields, "scaled": True}, found[1].inputs[0]
    columns = rules.only_readers(graph, scores, "Reshape")
    fits = columns and columns[0].shape == (*taken.shape, 1)
    return (columns[0], fields, scales) if columns and fits else None


def _over_their_sum(graph: Graph, taken: Node) -> tuple[Node, Fields] | None:
    readers = {reader.kind: reader for reader in graph.readers[taken] if reader}
    if len(graph.readers[taken]) != 2 or readers.keys() != {"Reduce", "Divide"}:
        return None
    total, guard = _with_number(graph, readers["Reduce"], "Add") or (readers["Reduce"], 0.0)
    if readers["Divide"].inputs == (taken, total) and rules.sums_along(readers["Reduce"], -1):
        return readers["Divide"], {"scoring": "normalized", "guard": guard}
    return None


def _with_number(graph: Graph, node: Node, kind: str) -> tuple[Node, float] | None:
    """If the node's one reader adds a number or multiplies by one, give that reader and number."""
    found = rules.combined(graph, node, kind)
    if found is None or (value := rules.number(found[1])) is None:
        return None
    # The shortest text that gives this float32, which is how the model wrote it.
    return found[0], float(str(np.float32(value)))
