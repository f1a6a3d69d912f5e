"""Rules for products: a norm before them, a shared input, and a gate or an epilogue after them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import mlx.nn as nn

from autotune.compiler import primitives
from autotune.compiler.graph import CONSTANT, INPUT, Graph, Node
from autotune.compiler.passes import layouts, rules
from autotune.compiler.passes.rules import Fusion, Norm
from autotune.compiler.passes.simplify import swapped, unbroadcast
from autotune.errors import AutotuneError
from autotune.ops.formats import Quantization
from autotune.ops.matmul import calls
from autotune.ops.matmul.operands import Operands, Weight
from autotune.ops.matmul.problem import LARGEST_GROUP

# By the name of the activation that computes it.
FORMULAS: dict[str, rules.Formula] = {
    "swiglu": lambda gate, up: nn.silu(gate) * up,
    "geglu": lambda gate, up: nn.gelu(gate) * up,
    "geglu_tanh": lambda gate, up: nn.gelu_approx(gate) * up,
    "silu": lambda y: nn.silu(y),
    "gelu": lambda y: nn.gelu(y),
    "gelu_tanh": lambda y: nn.gelu_approx(y),
    "relu": lambda y: nn.relu(y),
    "relu2": lambda y: nn.relu2(y),
}


class Product(NamedTuple):
    """One product, plain or of experts.

    Attributes:
        call: The product's own node.
        result: That, or the sum with its bias.
        routing: For experts, their indices and whether those are sorted.
    """

    call: Node
    result: Node
    x: Node
    weight: Any
    layout: str
    packing: Quantization | None = None
    routing: tuple[Node, bool] | None = None

    @property
    def kind(self) -> tuple[object, ...]:
        """What the products of one launch must have in common."""
        return self.x, self.layout, self.packing, self.routing, self.weight.bias is None


class Form(NamedTuple):
    """Products of one input, with what follows them."""

    products: Sequence[Product]
    outputs: Sequence[Node]
    activation: str | None = None
    residual: Node | None = None


def fusions(graph: Graph) -> Iterator[Fusion]:
    bare, products = _bare(graph), by_result(graph)
    found = list(activated(graph, products, FORMULAS))
    gated = [form for form in found if len(form.products) > 1]
    taken = {product.call for form in gated for product in form.products}
    alone = [form for form in found if len(form.products) == 1]
    alone += [Form([product], [product.result]) for product in products.values()]
    forms = [*gated, *_groups([p for p in products.values() if p.call not in taken])]
    grouped = {product.call for form in forms for product in form.products}
    forms += [added for form in alone if (added := with_residual(graph, form))]
    forms += [form for form in alone if form.products[0].call not in grouped]
    every = {product.call for product in bare}
    for form in forms:
        # A norm that anything else reads is launched anyway.
        if (norms := rules.norms(x := form.products[0].x)) and every.issuperset(graph.readers[x]):
            yield from (_fusion(form, norm) for norm in norms)
        yield _fusion(form)
    for product in bare:
        if product.call in grouped or product.call not in products:
            yield _fusion(Form([product], [product.call]))


@rules.once
def by_result(graph: Graph) -> dict[Node, Product]:
    """Find every product by a weight, with any bias.

    The products of one launch all have a bias, or none has. So where most of those that share an
    input have none, the others leave theirs to be added later.
    """
    pairs = [(bare, _with_bias(graph, bare)) for bare in _bare(graph)]
    count = Counter(biased.kind for _, biased in pairs)
    products = (bare if count[bare.kind] > count[biased.kind] else biased for bare, biased in pairs)
    return {product.result: product for product in products}


@rules.once
def _bare(graph: Graph) -> list[Product]:
    nodes = graph.of_kind("Matmul", "AddMM", "QuantizedMatmul")
    return [product for node in nodes if (product := _read(node))]


def packing_of(node: Node) -> Quantization | None:
    """Give a quantized product's format, or None if no kernel reads it."""
    group_size, bits, mode = node.arguments[:3]
    try:
        return Quantization.of(bits, group_size, primitives.MODES[mode])
    except (AutotuneError, IndexError):
        return None


def _read(node: Node) -> Product | None:
    x, right, *rest = node.inputs
    if node.kind == "QuantizedMatmul":
        if not (packing := packing_of(node)) or len(rest) != 1 + (packing.mode == "affine"):
            return None
        layout = "nt" if node.arguments[3] else "nn"
        return Product(node, node, x, Weight(right, *rest), layout, packing)
    bias = unbroadcast(rest[0]) if rest else None
    if bias and (node.arguments[:2] != (1, 1) or bias.shape != node.shape[-1:]):
        return None
    # Only for an array that the graph is given do we know how it lies in memory.
    if (stored := layouts.base(right)).kind not in (INPUT, CONSTANT):
        return None
    transposed = right.kind == "Transpose"
    if transposed and swapped(right).kind == "Transpose":
        return None
    by_rows = transposed == (len(stored.shape) == 2 and layouts.is_view(stored))
    weight = Weight(right if by_rows else swapped(right), bias=bias)
    return Product(node, node, x, weight, "nn" if by_rows else "nt")


def _with_bias(graph: Graph, product: Product) -> Product:
    if product.weight.bias is None and (found := rules.combined(graph, product.call)):
        total, bias = found
        if bias.shape == total.shape[-1:] and layouts.base(bias).kind in (INPUT, CONSTANT):
            return product._replace(result=total, weight=product.weight._replace(bias=bias))
    return product


def with_residual(graph: Graph, form: Form) -> Form | None:
    found = rules.combined(graph, form.outputs[0])
    return found and form._replace(outputs=found[:1], residual=found[1])


def activated(
    graph: Graph, products: Mapping[Node, Product], formulas: Mapping[str, rules.Formula]
) -> Iterator[Form]:
    """Find each activation of one product, and each gate of two that can share a launch."""
    forms = {(node.shape, node.dtype) for node in products}
    # Last first, so that a formula comes before any that is a part of it.
    roots = (node for node in reversed(graph.nodes) if node.kind in primitives.ELEMENTWISE)
    for root in (node for node in roots if (node.shape, node.dtype) in forms):
        for activation, formula in formulas.items():
            arguments = rules.match(graph, formula, root) or ()
            found = [products[node] for node in dict.fromkeys(arguments) if node in products]
            kinds = {(product.kind, product.result.shape) for product in found}
            if found and len(found) == len(arguments) and kinds == {(found[0].kind, root.shape)}:
                yield Form(found, [root], activation)


def _groups(products: Sequence[Product]) -> Iterator[Form]:
    alike = defaultdict(list)
    for product in products:
        alike[product.kind].append(product)
    for members in alike.values():
        for start in range(0, len(members) - 1, LARGEST_GROUP):
            group = members[start : start + LARGEST_GROUP]
            yield Form(group, [product.result for product in group])


def _fusion(form: Form, norm: Norm | None = None) -> Fusion:
    first = form.products[0]
    x, scale, eps, unit_offset = norm or (first.x, None, None, False)
    weights = tuple(product.weight for product in form.products)
    return rules.Fusion(
        calls.read,
        Operands(x, weights, form.residual, norm=scale),
        form.outputs,
        (product.call for product in form.products),
        layout=first.layout,
        packing=first.packing,
        activation=form.activation,
        eps=eps,
        unit_offset=unit_offset,
    )
