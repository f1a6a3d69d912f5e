"""Rules that put a dense MLP beside routed experts into the launches of those experts."""

from collections.abc import Iterator

from autotune.compiler.graph import Graph, Node
from autotune.compiler.passes import experts, products, rules
from autotune.compiler.passes.products import Form, Product
from autotune.ops.experts.problem import ACTIVATIONS


def fusions(graph: Graph) -> Iterator[rules.Fusion]:
    if not experts.by_result(graph):
        return
    plain = products.by_result(graph)
    formulas = {name: each for name, each in products.FORMULAS.items() if name in ACTIVATIONS}
    dense = {_alike(form): form for form in products.activated(graph, plain, formulas)}
    for form in experts.activated(graph):
        if shared := dense.get(_alike(form)):
            joined = [*form.products, *shared.products], [*form.outputs, *shared.outputs]
            yield experts.fusion(Form(*joined, form.activation))
    for product, total, scores in experts.weighted_sums(graph):
        if found := rules.combined(graph, total):
            result, gate = _ungated(graph, found[1])
            last = plain.get(result) if len(graph.readers[result]) == 1 else None
            if last and _format(last) == _format(product):
                form = Form([product, last], found[:1])
                for each in filter(None, (products.with_residual(graph, form), form)):
                    yield experts.fusion(each, scores, last.x, gate)


def _format(product: Product) -> tuple[object, ...]:
    return product.layout, product.packing


def _alike(form: Form) -> tuple[object, ...]:
    """Give what the first products of routed and of shared experts must have in common."""
    x = (first := form.products[0]).x
    return x.inputs[0] if x.kind == "Reshape" else x, form.activation, _format(first)


def _ungated(graph: Graph, node: Node) -> tuple[Node, Node | None]:
    """Read `sigmoid(gate) * y`, with one gate for each row, as y and the gate."""
    if node.kind == "Multiply" and len(graph.readers[node]) == 1:
        for factor, y in (node.inputs, node.inputs[::-1]):
            if factor.kind == "Sigmoid" and factor.shape == (*y.shape[:-1], 1):
                return y, factor.inputs[0]
    return node, None
