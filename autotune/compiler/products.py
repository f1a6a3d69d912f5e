"""Rules for products: a norm before them, a shared input, and a gate or an epilogue after them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from autotune.compiler import patterns
from autotune.compiler.graph import Graph, Node, Site
from autotune.compiler.intercept import ELEMENTWISE
from autotune.compiler.rule import Fusion, once, outline, placeholders
from autotune.errors import AutotuneError
from autotune.ops.formats import Quantization
from autotune.ops.matmul import calls
from autotune.ops.matmul.operands import Operands, Weight
from autotune.ops.matmul.problem import LARGEST_GROUP, Matmul
from autotune.patching import layouts

# By the name of the activation that computes it.
FORMULAS: dict[str, patterns.Formula] = {
    "swiglu": lambda gate, up: nn.silu(gate) * up,
    "geglu": lambda gate, up: nn.gelu(gate) * up,
    "geglu_tanh": lambda gate, up: nn.gelu_approx(gate) * up,
    "silu": lambda y: nn.silu(y),
    "gelu": lambda y: nn.gelu(y),
    "gelu_tanh": lambda y: nn.gelu_approx(y),
    "relu": lambda y: nn.relu(y),
}


class Product(NamedTuple):
    """`call` is what the product's own call returned, and `result` that with any bias."""

    call: Node
    result: Node
    x: Node
    weight: Weight
    layout: str
    packing: Quantization | None = None


class _Form(NamedTuple):
    """Products of one input, with what follows them."""

    products: Sequence[Product]
    outputs: Sequence[Node]
    activation: str | None = None
    residual: Node | None = None


@once
def fusions(graph: Graph) -> Sequence[Fusion]:
    return list(_fusions(graph))


def _fusions(graph: Graph) -> Iterator[Fusion]:
    bare, products = _bare(graph), by_result(graph)
    activated = list(_activated(graph, products))
    gated = [form for form in activated if len(form.products) > 1]
    taken = {product.call for form in gated for product in form.products}
    alone = [*(form for form in activated if len(form.products) == 1)]
    alone += [_Form([product], [product.result]) for product in products.values()]
    forms = [*gated, *_groups([p for p in products.values() if p.call not in taken])]
    grouped = {product.call for form in forms for product in form.products}
    forms += [added for form in alone if (added := _with_residual(form))]
    forms += [form for form in alone if form.products[0].call not in grouped]
    every = {product.call for product in bare}
    for form in forms:
        norm = form.products[0].x
        # A norm that anything else reads is launched anyway.
        if norm.kind == "rms_norm" and every.issuperset(norm.readers):
            yield from _fusion(form, norm.site)
        yield from _fusion(form)
    for product in bare:
        if product.call in grouped or product.call not in products:
            yield from _fusion(_Form([product], [product.call]))


@once
def by_result(graph: Graph) -> dict[Node, Product]:
    """Every product whose weight is the same at every step, with any bias."""
    return {product.result: product for product in map(_with_bias, _bare(graph))}


@once
def _bare(graph: Graph) -> list[Product]:
    calls = graph.results("matmul", "addmm", "quantized_matmul")
    return [product for node in calls if node.site and (product := _read(node, node.site))]


def _read(node: Node, site: Site) -> Product | None:
    """The call as a product, if its weight is the same at every step."""
    given, settings = site.fixed, site.settings
    if site.function == "quantized_matmul":
        if site.operands.keys() - given.keys() != {"x"}:
            return None
        try:
            packing = Quantization.of(settings["bits"], settings["group_size"], settings["mode"])
        except AutotuneError:
            return None
        weight = Weight(given["w"], given["scales"], given.get("biases"))
        layout = "nt" if settings["transpose"] else "nn"
        return Product(node, node, site.operands["x"], weight, layout, packing)
    unit = settings.get("alpha", 1) == settings.get("beta", 1) == 1
    if site.operands.keys() - given.keys() != {"a"} or "b" not in given or not unit:
        return None
    stored, layout = _as_stored(site.operands["b"], given["b"])
    return Product(node, node, site.operands["a"], Weight(stored, bias=given.get("c")), layout)


def _as_stored(node: Node, right: mx.array) -> tuple[mx.array, str]:
    """The weight behind a right operand, and the product's layout."""
    axes = list(range(right.ndim))
    swapped = node.kind == "Transpose" and list(node.arguments[0]) == axes[:-2] + axes[:-3:-1]
    held = (node.inputs[0] if swapped else node).array
    by_columns = held is not None and held.ndim == 2 and bool(layouts.probe(held))
    if swapped == by_columns:
        return right, "nn"
    return held if swapped and held is not None else mx.swapaxes(right, -1, -2), "nt"


def addend(node: Node) -> tuple[Node, Site, str] | None:
    """If the node's one reader adds another array to it: the sum, its call and that operand."""
    total = node.readers[0]
    if len(node.readers) > 1 or not (total and total.site and total.kind == "Add"):
        return None
    others = [name for name, operand in total.site.operands.items() if operand is not node]
    direct = len(total.site.operands) == 2 and len(others) == 1 and total.shape == node.shape
    return (total, total.site, others[0]) if direct and total.dtype == node.dtype else None


def _with_bias(product: Product) -> Product:
    if product.weight.bias is None and (found := addend(product.call)):
        total, site, name = found
        bias = site.fixed.get(name)
        if bias is not None and tuple(bias.shape) == total.shape[-1:]:
            return product._replace(result=total, weight=product.weight._replace(bias=bias))
    return product


def _with_residual(form: _Form) -> _Form | None:
    if found := addend(form.outputs[0]):
        total, site, name = found
        return form._replace(outputs=[total], residual=site.operands[name])
    return None


def _activated(graph: Graph, products: dict[Node, Product]) -> Iterator[_Form]:
    for root in graph.results(ELEMENTWISE):
        for activation, formula in FORMULAS.items():
            arguments = patterns.match(formula, root) or ()
            found = [products[node] for node in dict.fromkeys(arguments) if node in products]
            if found and len(found) == len(arguments) and len(set(map(_kind, found))) == 1:
                yield _Form(found, [root], activation)


def _kind(product: Product) -> tuple[object, ...]:
    """What the products of one launch have in common."""
    return product.x, product.layout, product.packing, product.weight.bias is None


def _groups(products: Sequence[Product]) -> Iterator[_Form]:
    alike = defaultdict(list)
    for product in products:
        alike[_kind(product)].append(product)
    for members in alike.values():
        for start in range(0, len(members) - 1, LARGEST_GROUP):
            group = members[start : start + LARGEST_GROUP]
            yield _Form(group, [product.result for product in group])


def _fusion(form: _Form, norm: Site | None = None) -> Iterator[Fusion]:
    """The form as a fusion, if its arrays pose a problem."""
    first = form.products[0]
    x, scale, eps = first.x, None, None
    if norm:
        x, scale, eps = norm.operands["x"], norm.fixed.get("weight"), norm.settings["eps"]
    weights = tuple(product.weight for product in form.products)
    operands = Operands(x, weights, form.residual, norm=scale)
    problem = _posed(outline(operands), first.layout, first.packing, form.activation, eps)
    if problem and all(output.dtype == x.dtype for output in form.outputs):
        replaced = frozenset({*form.outputs, *(product.call for product in form.products)})
        yield Fusion(problem, tuple(operands.arrays), tuple(form.outputs), replaced)


@lru_cache(256)
def _posed(outlined: Operands, *settings: Any) -> Matmul | None:
    try:
        return calls.read(placeholders(outlined), *settings)
    except AutotuneError:
        return None
