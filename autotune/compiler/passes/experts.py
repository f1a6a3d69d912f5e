"""Rules for an expert block: gate and up with their activation, and down with its weighted sum."""

from collections.abc import Iterator
from typing import Any

from autotune.compiler import primitives
from autotune.compiler.graph import Graph, Node
from autotune.compiler.passes import layouts, products, rules
from autotune.compiler.passes.products import Form, Product
from autotune.compiler.passes.simplify import swapped, unbroadcast
from autotune.compiler.passes.unsorting import GATHERS
from autotune.ops.experts import calls
from autotune.ops.experts.expression import clamped_gate
from autotune.ops.experts.operands import Operands, output_shapes
from autotune.ops.experts.problem import ACTIVATIONS, CLAMPED, ExpertProduct
from autotune.ops.matmul.operands import Weight

_FORMULAS = {n: clamped_gate if n == CLAMPED else products.FORMULAS[n] for n in ACTIVATIONS}


def fusions(graph: Graph) -> Iterator[rules.Fusion]:
    yield from map(fusion, activated(graph))
    for product, total, scores in weighted_sums(graph):
        form = Form([product], [total])
        if added := products.with_residual(graph, form):
            yield fusion(added, scores)
        yield fusion(form, scores)
    for product in _bare(graph):
        yield fusion(Form([product], [product.call]))


@rules.once
def _bare(graph: Graph) -> list[Product]:
    return [product for node in graph.of_kind(*GATHERS) if (product := _read(node))]


@rules.once
def by_result(graph: Graph) -> dict[Node, Product]:
    """Find every product of experts, with any bias."""
    return {each.result: each for each in (_with_bias(graph, bare) for bare in _bare(graph))}


@rules.once
def activated(graph: Graph) -> list[Form]:
    return list(products.activated(graph, by_result(graph), _FORMULAS))


def weighted_sums(graph: Graph) -> Iterator[tuple[Product, Node, Node]]:
    """Yield each product that only a weighted sum reads, with that sum and its scores."""
    for product in by_result(graph).values():
        if weighted := _weighted_sum(graph, product.result):
            yield product, *weighted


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


def fusion(
    form: Form,
    scores: Node | None = None,
    shared_x: Node | None = None,
    shared_gate: Node | None = None,
) -> rules.Fusion:
    """Make the fusion of a form, in which any products of shared experts come last."""
    first = form.products[0]
    assert first.routing is not None
    (indices, is_sorted), weights = first.routing, tuple(each.weight for each in form.products)
    return rules.Fusion(
        _problem,
        Operands._make([first.x, weights, indices, scores, form.residual, shared_x, shared_gate]),
        form.outputs,
        (product.call for product in form.products),
        results=tuple((output.shape, output.dtype) for output in form.outputs),
        settings=(first.packing, is_sorted, form.activation),
    )


def _problem(operands: Operands, results: Any, settings: Any) -> ExpertProduct | None:
    problem = calls.read(operands, *settings)
    made = tuple((shape, operands.x.dtype) for shape in output_shapes(problem, operands))
    return problem if results == made else None
