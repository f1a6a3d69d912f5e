"""Rules for an expert block: gate and up with their activation, and down with its weighted sum."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from autotune.compiler import patterns
from autotune.compiler.graph import Graph, Node, Site
from autotune.compiler.intercept import ELEMENTWISE, GATHERS, ROWS
from autotune.compiler.products import FORMULAS, addend
from autotune.compiler.rule import Fusion, outline, placeholders
from autotune.errors import AutotuneError
from autotune.ops.experts import calls, layout
from autotune.ops.experts.expression import clamped_gate
from autotune.ops.experts.operands import Operands, output_shape
from autotune.ops.experts.problem import CLAMPED, GATES, ExpertProduct
from autotune.ops.formats import Quantization
from autotune.ops.matmul.operands import Weight

_GATES = {name: clamped_gate if name == CLAMPED else FORMULAS[name] for name in GATES}


class _Product(NamedTuple):
    """`call` is what the product's own call returned, and `result` that with any bias."""

    call: Node
    result: Node
    x: Node
    indices: Node
    weight: Weight
    packing: Quantization | None
    sorted: bool

    @property
    def kind(self) -> tuple[object, ...]:
        """What the products of one launch have in common."""
        return self.x, self.indices, self.packing, self.sorted, self.weight.bias is None


def fusions(graph: Graph) -> Iterator[Fusion]:
    read = (_read(node, node.site) for node in graph.results(*GATHERS) if node.site)
    products = {product.result: product for product in map(_with_bias, filter(None, read))}
    for root in graph.results(ELEMENTWISE) if products else ():
        for activation, formula in _GATES.items():
            pair = [products.get(node) for node in patterns.match(formula, root) or ()]
            if pair and pair[0] and pair[1] and pair[0].kind == pair[1].kind:
                yield from _fusion((pair[0], pair[1]), root, activation)
    for product in products.values():
        if weighted := _weighted_sum(product.result):
            total, scores = weighted
            if added := addend(total):
                output, site, name = added
                yield from _fusion([product], output, None, scores, site.operands[name])
            yield from _fusion([product], total, None, scores)


def _read(node: Node, site: Site) -> _Product | None:
    """The call as a product, if only its rows and their experts change from step to step."""
    given, settings, dense = site.fixed, site.settings, site.function == "gather_mm"
    rows = "a" if dense else "x"
    if site.operands.keys() - given.keys() != {rows, "rhs_indices"}:
        return None
    try:
        if dense:
            weight, packing = Weight(given["b"].swapaxes(-1, -2)), None
        else:
            weight = Weight(given["w"], given["scales"], given.get("biases"))
            packing = Quantization.of(settings["bits"], settings["group_size"], settings["mode"])
    except AutotuneError:
        return None
    other = given.keys() & {"lhs_indices", "global_scale"} or not settings.get("transpose", True)
    if other or layout.why_illegal(given["b" if dense else "w"], swapped=dense):
        return None
    x, indices = site.operands[rows], site.operands["rhs_indices"]
    return _Product(node, node, x, indices, weight, packing, settings["sorted_indices"])


def _with_bias(product: _Product) -> _Product:
    """mlx-lm adds `expand_dims(bias[indices], -2)`."""
    if (found := addend(product.call)) is None:
        return product
    total, site, name = found
    added = site.operands[name]
    rows = added.inputs[0] if added.kind == "ExpandDims" and added.shape == total.shape else None
    if not (rows and rows.site and rows.kind == ROWS and rows.inputs[1] is product.indices):
        return product
    if (bias := rows.site.fixed.get("table")) is None:
        return product
    return product._replace(result=total, weight=product.weight._replace(bias=bias))


def _weighted_sum(result: Node) -> tuple[Node, Node] | None:
    """`(result.squeeze(-2) * scores).sum(axis=-2)` and the scores, if nothing else reads it."""
    summing = ("Multiply", "Reduce", "Squeeze")
    if chain := patterns.only_readers(result, "Squeeze", *summing):
        squeezed, scaled, reduced, total = chain
    # Scores in float32 widen the results, and the sum is rounded back.
    elif chain := patterns.only_readers(result, "Squeeze", "AsType", *summing, "AsType"):
        squeezed, _, scaled, reduced, _, total = chain
    else:
        return None
    over_choices = patterns.sums_along(reduced, -2) and squeezed.shape == scaled.shape
    seen = total.site or all(reader and reader.site for reader in total.readers)
    if not (over_choices and scaled.site and seen):
        return None
    scores = [node for node in scaled.site.operands.values() if node is not squeezed]
    plain = squeezed.shape == (*result.shape[:-2], result.shape[-1])
    return (total, scores[0]) if plain and len(scores) == 1 else None


def _fusion(
    products: Sequence[_Product],
    output: Node,
    activation: str | None,
    scores: Node | None = None,
    residual: Node | None = None,
) -> Iterator[Fusion]:
    """The form as a fusion, if its arrays pose a problem."""
    first, weights = products[0], tuple(product.weight for product in products)
    operands = Operands(first.x, weights, first.indices, scores, residual)
    settings = (first.packing, first.sorted, activation)
    if problem := _posed(outline(operands), outline(output), *settings):
        replaced = frozenset({output, *(product.call for product in products)})
        yield Fusion(problem, tuple(operands.arrays), (output,), replaced)


@lru_cache(64)
def _posed(outlined: Operands, output: Any, *settings: Any) -> ExpertProduct | None:
    operands = placeholders(outlined)
    try:
        problem = calls.read(operands, *settings)
    except AutotuneError:
        return None
    fits = (output.shape, output.dtype) == (output_shape(problem, operands), operands.x.dtype)
    return problem if fits else None
