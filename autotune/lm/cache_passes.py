"""Passes and rules for the nodes that a step's caches leave in its graph."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import mlx.core as mx

from autotune.compiler.capture import ATTENTION, ROPE
from autotune.compiler.graph import INPUT, Graph, Node, call
from autotune.compiler.passes import attention, rope, rules, simplify
from autotune.lm.standins import MASK, OFFSET, WRITE, window_within
from autotune.ops.append import operands as append
from autotune.ops.append.problem import PAGE_ROWS, Append
from autotune.ops.attention import calls
from autotune.ops.formats import DTYPE_NAMES

_ATTENDED, _PAGE = "attended", "page_write"
_ATTENTIONS = (ATTENTION, attention.QUANTIZED)
_ROTATION = ("dims", "traditional", "norm", "unit_offset", "gain")


def _over_buffers(node: Node) -> Any:
    """Give an attention call's operands, with its bounds, if it reads one group's whole buffers."""
    found = attention.operands_of(node) if node.kind in _ATTENTIONS else None
    if not found or found.window or found.mask is None:
        return None
    buffers = (*found.keys, *found.values)
    bounds = {each.kind == WRITE and each.argument("bounds") for each in buffers}
    return found._replace(bounds=bounds.pop()) if len(bounds) == 1 and all(bounds) else None


def _own_window(operands: Any) -> int | None:
    """Give the window of a call's mask, if that is its cache's own."""
    mask = operands and operands.mask
    if not mask or mask.kind != MASK or mask.argument("bounds") is not operands.bounds:
        return None
    return window_within(mask.argument("window"), operands.slots)


@rules.once
def _plain_calls(graph: Graph) -> dict[Node, Any]:
    """Find the calls of attention that read whole buffers under the cache's own mask."""
    found = {node: _over_buffers(node) for node in graph.of_kind(*_ATTENTIONS)}
    return {node: each for node, each in found.items() if _own_window(each) is not None}


def only_attends(graph: Graph) -> bool:
    """Say whether nothing but plain attention reads a buffer or a mask.

    Then spare slots cannot matter, and the graph is the same at any capacity.
    """
    plain, readers = _plain_calls(graph), graph.readers
    writes = graph.of_kind(WRITE)
    return (
        all(r is None or r in plain for node in writes for r in readers[node])
        and all(r in plain for node in graph.of_kind(MASK) for r in readers[node])
        and all(readers[node.inputs[0]] == [node] and None in readers[node] for node in writes)
        and not any(each.queries.kind == WRITE for each in plain.values())
    )


def only_rotates(graph: Graph) -> bool:
    """Say whether only RoPE reads a scalar offset. It alone surely treats that as a number."""
    offsets = (node for node in graph.of_kind(OFFSET) if not node.shape)
    return all(r and r.kind == ROPE for node in offsets for r in graph.readers[node])


def resized(graph: Graph, arrays: Sequence[Node | mx.array]) -> Graph:
    """Give a graph that only attends the shapes of these inputs, whose buffers have grown."""
    inputs = [
        node if node.shape == array.shape else Node(INPUT, array.shape, array.dtype)
        for node, array in zip(graph.inputs, arrays, strict=True)
    ]
    slots = dict(zip(graph.inputs, (node.shape[2:3] for node in inputs), strict=True))
    sizes = {node.argument("bounds"): slots[node.inputs[0]] for node in graph.of_kind(WRITE)}

    def make(node: Node, sources: tuple[Node, ...]) -> Node:
        if node.kind == WRITE:
            return Node(WRITE, sources[0].shape, node.dtype, sources, node.arguments)
        if node.kind == MASK:
            size = sizes[node.argument("bounds")]
            named = node.arguments._replace(named=node.arguments.named | {"capacity": size[0]})
            return Node(MASK, (*node.shape[:-1], *size), node.dtype, sources, named)
        return node.with_inputs(sources)

    return graph if inputs == list(graph.inputs) else graph.rewrite(make, inputs=inputs)


def bounded_attention(graph: Graph) -> Iterator[rules.Fusion]:
    """Find attention over whole buffers, for a kernel that reads their length on the device."""
    for node in graph.of_kind(*_ATTENTIONS):
        if operands := _over_buffers(node):
            if (window := _own_window(operands)) is not None:
                operands = operands._replace(causal=True, window=window, mask=None)
            yield rules.Fusion(calls.read, operands, [node])


def paged(graph: Graph, unquantized: int) -> Graph | None:
    """Make each of so many layers add its rows to a page, and leave its buffers as they are.

    The pages are further inputs, and each takes the place of a layer's buffers among the outputs.
    Attention still reads the buffers alone, so the graph is right only while its pages are empty,
    until `appending` has replaced every such call.
    """
    calls = {n: each for n, each in _plain_calls(graph).items() if n.kind == ATTENTION}
    layers = {each.keys[0]: (node, each) for node, each in calls.items()}
    pages, outputs = list[Node](), list[Node]()
    waiting = iter(graph.outputs)
    for output in waiting:
        if output in layers:
            node, each = layers[output]
            keys, values = output, next(waiting)
            private = all(graph.readers[write] == [node, None] for write in (keys, values))
            if not private or each.values[0] is not values or keys.dtype != values.dtype:
                return None
            shape = (*keys.shape[:2], PAGE_ROWS, keys.shape[3] + values.shape[3])
            pages.append(page := Node(INPUT, shape, keys.dtype))
            rows = {"keys": keys.argument("rows"), "values": values.argument("rows")}
            output = call(_PAGE, _first_rows, page, page=page, **rows, attention=node)
        outputs.append(output)
    if not len(pages) == len(calls) == unquantized > 0:
        return None

    def make(node: Node, sources: tuple[Node, ...]) -> Node:
        if node in calls:
            # The launch gives its heads side by side, as a model's output projection takes them.
            batch, heads, rows, size = node.shape
            like = Node(INPUT, (batch, rows, heads * size), node.dtype)
            joined = call(_ATTENDED, _side_by_side, like, heads=node.with_inputs(sources))
            split = simplify.reshaped(joined, (batch, rows, heads, size))
            return simplify.transposed(split, rope.HEADS_FIRST)
        if node.kind == _PAGE:
            return node.with_inputs((*sources[:-1], _joined(sources[-1])))
        if node.kind in ("Reshape", "Transpose"):
            return simplify.view(node, sources[0])
        return node.with_inputs(sources)

    return Graph([*graph.inputs, *pages], outputs).rewrite(make)


def _joined(heads: Node) -> Node:
    while heads.kind != _ATTENDED:
        heads = heads.inputs[0]
    return heads


def _side_by_side(heads: mx.array) -> mx.array:
    return heads.transpose(rope.HEADS_FIRST).flatten(2)


def _first_rows(page: mx.array, keys: mx.array, values: mx.array, attention: mx.array) -> mx.array:
    page[:, :, : keys.shape[2]] = mx.concatenate([keys, values], -1)
    return page


@rules.once
def appending(graph: Graph) -> list[rules.Fusion]:
    """Find each write to a page with its attention, and with the rotation and norms before them."""
    return list(_appending(graph))


def _appending(graph: Graph) -> Iterator[rules.Fusion]:
    for page in graph.of_kind(_PAGE):
        output = page.argument("attention")
        given = _over_buffers(output.inputs[0])
        keys, values = given.keys[0], given.values[0]
        plain = append.Operands(
            rope.tokens_first(given.queries),
            rope.tokens_first(keys.argument("rows")),
            rope.tokens_first(values.argument("rows")),
            *(keys.inputs[0], values.inputs[0], page.inputs[0], keys.argument("page_bounds")),
            given.sinks,
            scale=given.scale,
            window=_own_window(given) or 0,
        )
        _, heads, rows, _ = given.queries.shape
        # Past the step's rows, a page holds anything.
        shape = (*page.shape[:2], rows, page.shape[3])
        written = Node("Slice", shape, page.dtype, (page,), ((0,) * 4, shape, (1,) * 4))
        rotations = *_with_rotation(graph, plain), (plain, (), {})
        for (operands, also, how), (new_values, epsilon) in product(rotations, _values(plain)):
            yield rules.Fusion(
                _problem,
                operands._replace(new_values=new_values),
                (output, page),
                (*output.inputs, *also),
                {page: written},
                heads=heads,
                value_norm=epsilon,
                **how,
            )


def _values(plain: Any) -> Iterator[tuple[Node, float | None]]:
    """Yield the step's values from before any norm that has no weight, and then as they are."""
    given = plain.new_values
    normed = given.inputs[0] if given.kind == "Reshape" else given
    for x, weight, epsilon, _ in rules.norms(normed):
        if weight is None and x.shape[-1] == plain.values.shape[-1]:
            yield simplify.reshaped(x, given.shape), epsilon
    yield given, None


def _with_rotation(graph: Graph, plain: Any) -> Iterator[tuple[Any, Any, dict[str, Any]]]:
    """Give the operands and the problem's fields, if queries and keys share one rotation."""
    rotated = plain.queries, plain.new_keys
    # The keys are read by their write to the buffer and by that to the page.
    if [node.kind == ROPE and len(graph.readers[node]) for node in rotated] != [1, 2]:
        return
    for queries, keys in rope.alike(*(rope.read(graph, node) for node in rotated)):
        if angles := rope.angle_nodes(queries):
            operands = plain._replace(queries=queries.source, new_keys=keys.source)
            operands = operands._replace(offsets=angles[0], freqs=angles[1])
            operands = operands._replace(query_norm=queries.norm_weight, key_norm=keys.norm_weight)
            how = queries.settings
            yield operands, rotated, {name: how[name] for name in _ROTATION}


def _problem(operands: append.Operands, heads: int, **fields: Any) -> Append | None:
    batch, kv_heads, slots, size = operands.keys.shape
    problem = Append(
        *(heads, kv_heads, size, slots, operands.rows, DTYPE_NAMES.get(operands.queries.dtype, "")),
        batch=batch,
        value_size=operands.values.shape[3],
        causal=True,
        window=operands.window,
        sinks=operands.sinks is not None,
        scale=operands.scale,
        **fields,
    )
    return problem if operands.scale and append.matches(problem, operands) else None
