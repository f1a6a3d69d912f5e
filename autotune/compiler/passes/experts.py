"""Rules for an expert block: gate and up with their activation, and down with its weighted sum."""

from collections.abc import Iterator
from typing import Any

from autotune.compiler import primitives
from autotune.compiler.graph import Graph, Node
from autotune.compiler.passes import layouts, products, rules
from autotune.compiler.passes.products import Form, Product
from autotune.compiler.passes.simplify import swapped, unbroadcast
from autotune.ops.experts import calls
from autotune.ops.experts.expression import clamped_gate
from autotune.ops.experts.operands import Operands, output_shape
from autotune.ops.experts.problem import CLAMPED, GLU_GATES, ExpertProduct
from autotune.ops.matmul.operands import Weight

GATHERS = ("GatherMM", "GatherQMM")
_GATES = {name: clamped_gate if name == CLAMPED else products.FORMULAS[name] for name in GLU_GATES}


def fusions(graph: Graph) -> Iterator[rules.Fusion]:
    bare = [product for node in graph.of_kind(*GATHERS) if (product := _read(node))]
    found = {product.result: product for product in (_with_bias(graph, each) for each in bare)}
    for form in products.activated(graph, found, _GATES):
        yield _fusion(form)
    for product in found.values():
        if weighted := _weighted_sum(graph, product.result):
            form = Form([product], weighted[:1])
            if added := products.with_residual(graph, form):
                yield _fusion(added, weighted[1])
            yield _fusion(form, weighted[1])
    for product in bare:
        yield _fusion(Form([product], [product.call]))


def _read(node: Node) -> Product | None:
    """Read a gather as a product, if it picks only experts, and those lie as kernels read them."""
    x, stack, *rest, left, indices = node.inputs
    packing, (left_sorted, is_sorted) = None, node.arguments[:2]
    if node.kind == "GatherQMM":
        packing, (transpose, left_sorted, is_sorted) = (
            products.packing_of(node),
            node.arguments[3:6],
        )
        if not (packing and transpose and len(rest) == 1 + (packing.mode == "affine")):
            return None
    elif stack.kind != "Transpose" or (stack := swapped(stack)).kind == "Transpose":
        return None
    if left_sorted or not primitives.is_default_index(left, x):
        return None
    if layouts.is_view(layouts.base(stack)):
        return None
    weight = Weight(stack, *rest)
    return Product(node, node, x, weight, "nt", packing, (unbroadcast(indices), is_sorted))


def _with_bias(graph: Graph, product: Product) -> Product:
    """Take in `expand_dims(bias[indices], -2)`, which is how mlx-lm adds a bias."""
    if product.routing and (found := rules.combined(graph, product.call)):
        total, added = found
        rows = added.inputs[0] if added.kind == "Reshape" and added.shape == total.shape else added
        if rows.kind == "Gather" and rows.arguments[0] == [0]:
            bias, index = rows.inputs
            indices = product.routing[0]
            if index is indices or (indices.kind == "AsType" and index is indices.inputs[0]):
                return product._replace(result=total, weight=product.weight._replace(bias=bias))
    return product


def _weighted_sum(graph: Graph, result: Node) -> tuple[Node, Node] | None:
    """Find `(result.squeeze(-2) * scores).sum(axis=-2)` and the scores, if only that reads it."""
    summing = ("Multiply", "Reduce", "Reshape")
    if chain := rules.only_readers(graph, result, "Reshape", *summing):
        rows, scaled, reduced, total = chain
    # Scores in float32 widen the results, and the sum is rounded back.
    elif chain := rules.only_readers(graph, result, "Reshape", "AsType", *summing, "AsType"):
        _, rows, scaled, reduced, _, total = chain
    else:
        return None
    squeezed = rows.shape == scaled.shape == (*result.shape[:-2], result.shape[-1])
    scores = scaled.inputs[scaled.inputs[0] is rows]
    return (total, scores) if squeezed and rules.sums_along(reduced, -2) else None


def _fusion(form: Form, scores: Node | None = None) -> rules.Fusion:
    first, [output] = form.products[0], form.outputs
    assert first.routing is not None
    weights = tuple(product.weight for product in form.products)
    return rules.Fusion(
        _problem,
        Operands._make([first.x, weights, first.routing[0], scores, form.residual]),
        form.outputs,
        (product.call for product in form.products),
        output=(output.shape, output.dtype),
        settings=(first.packing, first.routing[1], form.activation),
    )


def _problem(operands: Operands, output: Any, settings: Any) -> ExpertProduct | None:
    problem = calls.read(operands, *settings)
    return problem if output == (output_shape(problem, operands), operands.x.dtype) else None
