"""The rule for all that lies between a recurrent layer's input and output projections.

It starts from mlx-lm's call of the recurrence, and reads outwards in both directions.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from math import inf, isclose
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from autotune.compiler.capture import GATED_DELTA_ARGUMENTS, RMS_NORM
from autotune.compiler.graph import Graph, Node, constant, ordered
from autotune.compiler.passes import columns, rules
from autotune.errors import AutotuneError
from autotune.ops.accuracy import Indices
from autotune.ops.formats import DTYPE_NAMES
from autotune.ops.gated_delta import stock as gated_delta
from autotune.ops.gated_delta_net.operation import GatedDeltaNet
from autotune.ops.mixer import SIGNATURE, Mixer, Operands
from autotune.ops.recurrence import MOST_TOKENS
from autotune.ops.ssm import operation as ssm

_KERNELS = (gated_delta.KERNEL, ssm.KERNEL)


class _Mismatch(Exception):
    """The graph computes something else."""


class _Reading(NamedTuple):
    """What surrounds one call of a recurrence.

    Attributes:
        problem: It lacks the fields that the convolutions and the projections decide.
        letters: The queries, keys and values as they were convolved, and the other letters.
        weights: The small weights, by name.
    """

    problem: Mixer
    letters: Mapping[str, Node]
    weights: Mapping[str, Any]
    output: Node


class _Convolution(NamedTuple):
    x: Node
    history: Node
    filter: Node
    bias: Node | None
    mask: Node | None
    new_history: Node


def fusions(graph: Graph) -> Iterator[rules.Fusion]:
    for node in graph.of_kind(gated_delta.LOOP, gated_delta.KERNEL, ssm.SCAN, ssm.KERNEL):
        results = {item.arguments: item for item in graph.readers[node] if item}
        if results.keys() == {0, 1} and results[0].shape[1] <= MOST_TOKENS:
            read = _ssm if node.kind in (ssm.SCAN, ssm.KERNEL) else _gated_delta_net
            with suppress(_Mismatch, AutotuneError):
                yield _fusion(graph, node, read(graph, node, results[0]), results[1])


def _require(condition: object) -> None:
    if not condition:
        raise _Mismatch


def _gated_delta_net(graph: Graph, call: Node, y: Node) -> _Reading:
    _require(call.arguments.has_only(*GATED_DELTA_ARGUMENTS))
    q, k, v, decays, beta = map(call.argument, GATED_DELTA_ARGUMENTS[:5])
    dtype, (batch, tokens, key_heads, key_size) = y.dtype, k.shape
    (q, query_norm), (k, key_norm) = _normed(q, 1 / key_size), _normed(k, key_size**-0.5)
    [exponent] = _made_by(decays, "Exp", dtype)
    negative, softplus = _operands(exponent, "Multiply", "Negative", dtype)
    [a_log] = _made_by(_made_by(negative, "Negative", dtype)[0], "Exp", dtype)
    total, zero = _operands(softplus, "LogAddExp", "Add", dtype)
    a, dt_bias = sorted(_made_by(total, "Add", dtype), key=lambda node: -len(node.shape))
    [b] = _made_by(beta, "Sigmoid", dtype)
    _require(rules.number(zero) == 0 and query_norm == key_norm and a.shape == decays.shape)
    _require(q.shape == k.shape and v.shape == y.shape and b.shape == y.shape[:3])
    norm_node = _only_reader(graph, y)
    x, weight, epsilon = _norm(norm_node)
    _require(x is y and weight)
    activation, z, output = _gated(graph, norm_node, dtype)
    problem = GatedDeltaNet(
        *(key_heads, y.shape[2], key_size, y.shape[3], tokens, batch, DTYPE_NAMES.get(dtype, "")),
        norm=epsilon,
        # Front ends work out this epsilon in ways that differ in the last bit.
        key_norm=float(f"{key_norm:.9g}"),
        gates="vector" if len(decays.shape) == 4 else "scalar",
        activation=activation,
    )
    weights = {"a_log": a_log, "dt_bias": dt_bias, "norm": weight}
    return _Reading(problem, dict(zip("qkvzba", (q, k, v, z, b, a), strict=True)), weights, output)


def _ssm(graph: Graph, call: Node, y: Node) -> _Reading:
    _require(call.arguments.has_only(*ssm.ARGUMENTS[:-1]))
    *arrays, _, limits = map(call.argument, ssm.ARGUMENTS[:9])
    _require(all(type(each) is Node for each in arrays) and type(limits) in (list, tuple))
    v, a_log, k, q, skip, a, dt_bias = arrays
    dtype, (batch, tokens, groups, state_size) = y.dtype, k.shape
    _require(q.shape == k.shape and a.shape == y.shape[:3] and len(limits) == 2)
    activation, z, output = _gated(graph, y, dtype)
    _require(activation == "silu")
    problem = ssm.Ssm(
        *(groups, y.shape[2], state_size, y.shape[3], tokens, batch, DTYPE_NAMES.get(dtype, "")),
        least_dt=limits[0],
        most_dt=None if limits[1] == inf else limits[1],
    )
    weights: dict[str, Any] = {"a_log": a_log, "dt_bias": dt_bias, "skip": _uncast(skip, dtype)}
    # Any other norm is left in the graph. The output projection fuses one over the whole row.
    with suppress(_Mismatch):
        x, own, epsilon = _norm(norm_node := _only_reader(graph, output))
        _require(not own and x is output and x.shape[-1] == problem.norm_width)
        output, weights["norm"] = _multiplied(graph, norm_node, dtype)
        problem = replace(problem, norm=epsilon)
    return _Reading(problem, dict(zip("qkvza", (q, k, v, z, a), strict=True)), weights, output)


def _uncast(node: Node, dtype: mx.Dtype) -> Node:
    """Look through casts that lose no more than the activations' own rounding."""
    while node.kind == "AsType" and node.dtype in (dtype, mx.float32):
        node = node.inputs[0]
    return node


def _made_by(node: Node, kind: str, dtype: mx.Dtype) -> list[Node]:
    """Give the inputs of a node that must be of this kind, all without casts."""
    _require((node := _uncast(node, dtype)).kind == kind)
    return [_uncast(each, dtype) for each in node.inputs]


def _operands(node: Node, kind: str, first: str, dtype: mx.Dtype) -> list[Node]:
    """Give the two inputs of a commutative node, beginning with the one of kind `first`."""
    return sorted(_made_by(node, kind, dtype), key=lambda each: each.kind != first)


def _activated(node: Node, dtype: mx.Dtype) -> tuple[str, Node]:
    """Read a sigmoid or a SiLU as its name and its argument."""
    if _uncast(node, dtype).kind == "Sigmoid":
        return "sigmoid", _made_by(node, "Sigmoid", dtype)[0]
    sigmoid, x = _operands(node, "Multiply", "Sigmoid", dtype)
    _require(_made_by(sigmoid, "Sigmoid", dtype) == [x])
    return "silu", x


def _norm(node: Node) -> tuple[Node, Node | None, float]:
    _require(readings := rules.norms(node))
    return readings[-1][:3]


def _normed(node: Node, scale: float) -> tuple[Node, float]:
    """Read `scale * rms_norm(x)`, with no weight, as x and the epsilon."""
    normed, factor = _operands(node, "Multiply", RMS_NORM, node.dtype)
    x, weight, epsilon = _norm(normed)
    rounding = float(mx.finfo(node.dtype).eps)
    _require(not weight and isclose(rules.number(factor) or 0, scale, rel_tol=rounding))
    return x, epsilon


def _only_reader(graph: Graph, node: Node) -> Node:
    reader, *others = graph.readers[node]
    _require(reader and not others)
    found: Node = reader
    return found


def _past_views(graph: Graph, node: Node, dtype: mx.Dtype) -> Node:
    """Go on through the reshapes and harmless casts that alone read a node."""
    with suppress(_Mismatch):
        reader = _only_reader(graph, node)
        if reader.kind == "Reshape" or _uncast(reader, dtype) is not reader:
            return _past_views(graph, reader, dtype)
    return node


def _multiplied(graph: Graph, node: Node, dtype: mx.Dtype) -> tuple[Node, Node]:
    """Give the product that alone reads a node, past any views, and its other factor."""
    found = rules.combined(graph, _past_views(graph, node, dtype), "Multiply")
    if not found:
        raise _Mismatch
    return _past_views(graph, found[0], dtype), _uncast(found[1], dtype)


def _gated(graph: Graph, node: Node, dtype: mx.Dtype) -> tuple[str, Node, Node]:
    """Read `activation(z) * node` as the activation's name, z and the product."""
    product, gate = _multiplied(graph, node, dtype)
    activation, z = _activated(gate, dtype)
    _require(z.size == node.size)
    return activation, z, product


def _convolution(graph: Graph, result: Node) -> _Convolution:
    """Read the SiLU of a causal depthwise convolution over a history and a step's tokens."""
    dtype, bias, mask = result.dtype, None, None
    activation, node = _activated(result, dtype)
    if node.kind == "Add":
        node, bias = _operands(node, "Add", "Convolution", dtype)
    _require(activation == "silu" and node.shape == result.shape)
    if node.kind == "Convolution":
        _require(node.arguments == ([1], [0], [0], [1], [1], node.shape[-1], False))
        window, weight = node.inputs
    else:
        window, weight = _summed_taps(node, dtype)
    _require((window.kind, window.arguments, len(window.inputs)) == ("Concatenate", (1,), 2))
    history, x = window.inputs
    if x.kind == "Select":
        condition, x, zero = x.inputs
        _require(condition.kind == "Reshape" and condition.shape == (*x.shape[:2], 1))
        _require(rules.number(zero) == 0)
        mask = condition.inputs[0]
    kept = next((each for each in graph.readers[window] if each and each.kind == "Slice"), node)
    _require(x.shape == result.shape and kept.shape == history.shape)
    _require(kept.arguments == ((0, x.shape[1], 0), window.shape, (1, 1, 1)))
    [kept] = rules.only_readers(graph, kept, "contiguous") or [kept]
    return _Convolution(x, history, weight, bias, mask, kept)


def _summed_taps(node: Node, dtype: mx.Dtype) -> tuple[Node, Node]:
    """Read one token's convolution, written as `(window * weight).sum(1)`, as those two."""
    total = node
    while (total := _uncast(total, dtype)).kind == "Reshape":
        total = total.inputs[0]
    _require(total.shape == node.shape and rules.sums_along(total, -2))
    window, weight = _operands(total.inputs[0], "Multiply", "Concatenate", dtype)
    _require(weight.kind == "Reshape" and weight.shape == (1, *window.shape[1:]))
    return window, weight.inputs[0]


@cache
def _no_padding() -> Node:
    return constant(mx.array([], mx.int32))


def _padding(mask: Node | None, problem: Mixer) -> Node:
    """Read a mask as `arange(tokens) >= padding[:, None]`, which is how a cache makes it."""
    if mask is None:
        return _no_padding()
    _require(mask.kind == "GreaterEqual")
    positions, bounds = mask.inputs
    _require((positions.kind, positions.arguments) == ("Arange", (0, problem.tokens, 1)))
    _require((bounds.kind, bounds.shape) == ("Reshape", (problem.batch, 1)))
    return bounds.inputs[0]


def _grouped(found: Mapping[str, Indices], sources: Sequence[Node]) -> tuple[str, list[Node]]:
    """Spell which letters begin in each source and in what order, and list those sources."""
    groups: dict[Node, str] = {}
    for letter, numbers in found.items():
        source = sources[numbers[0] // columns.SOURCE_STEP]
        groups[source] = groups.get(source, "") + letter
    spelled = ("".join(sorted(group, key=lambda each: found[each][0])) for group in groups.values())
    return "+".join(spelled), list(groups)


def _lie_as_in(
    problem: Mixer, found: Mapping[str, Indices], rows: Sequence[Indices], convolved: bool = False
) -> bool:
    """Say whether every element of every letter is in the column that the problem says."""
    groups = (problem.convolutions if convolved else problem.projections).split("+")
    if [row.shape for row in rows] != [(problem.count(group),) for group in groups]:
        return False
    arrays = [row[None, None] for row in rows]
    wanted = (problem.take(arrays, letter, convolved)[0, 0] for letter in found)
    return all(map(np.array_equal, found.values(), wanted))


def _fusion(graph: Graph, call: Node, reading: _Reading, new_state: Node) -> rules.Fusion:
    problem, letters, weights, output = reading
    step = problem.batch, problem.tokens
    _require(all(each.shape[:2] == step for each in letters.values()))
    _require(output.shape == (*step, problem.width) and output.dtype == letters["v"].dtype)

    sources: list[Node] = []
    found = {letter: columns.traced(sources, letters[letter]).ravel() for letter in "qkv"}
    spelled, results = _grouped(found, sources)
    convolutions = [_convolution(graph, each) for each in results]
    histories, filters = zip(*((c.history, c.filter) for c in convolutions), strict=True)
    biases = tuple(each.bias for each in convolutions if each.bias)
    taps = {"taps": histories[0].shape[1] + 1, "taps_first": len(filters[0].shape) == 2}
    problem = replace(problem, convolutions=spelled, conv_bias=bool(biases), **taps)
    _require(_lie_as_in(problem, found, [columns.numbered(sources, r) for r in results], True))

    sources = []
    channels = [columns.traced(sources, each.x)[None, None] for each in convolutions]
    found = {letter: problem.take(channels, letter, True)[0, 0] for letter in "qkv"}
    found |= {each: columns.traced(sources, letters[each]).ravel() for each in problem.letters[3:]}
    spelled, projected = _grouped(found, sources)
    rows = [columns.numbered(sources, each) for each in projected]
    problem = replace(problem, projections=spelled)
    if not _lie_as_in(problem, found, rows):
        _require(_lie_as_in(problem := replace(problem, interleaved=True), found, rows))

    mask = convolutions[0].mask
    _require(all(each.mask is mask for each in convolutions))
    _require(call.kind == ssm.KERNEL or call.argument("mask") is mask)
    _require(mask is None or (call.kind in _KERNELS) == problem.replaces_kernel)
    state, padding = call.argument("state"), _padding(mask, problem)
    _require(state and new_state.dtype == state.dtype)
    given: Any = tuple(projected), state, histories, filters, biases, padding
    operands = Operands(*given, **weights)
    outputs = [output, new_state, *(each.new_history for each in convolutions)]
    inside = _inside(graph, outputs, operands.arrays, [*projected, state, *histories])
    # The state is float32, but stock builds it from keys and values that it has rounded.
    rounded = Node("AsType", new_state.shape, output.dtype, (new_state,), (output.dtype,))
    return rules.Fusion(_read, operands, outputs, inside, {new_state: rounded}, problem=problem)


def _inside(
    graph: Graph, outputs: Sequence[Node], operands: Sequence[Any], varying: Sequence[Node]
) -> set[Node]:
    """Give the nodes between the `varying` operands and the outputs. Nothing else may read one."""
    reached = set(varying)
    for node in ordered(outputs, lambda node: () if node in operands else node.inputs):
        if node not in operands and not reached.isdisjoint(node.inputs):
            reached.add(node)
    inside = reached.difference(varying)
    _require(all(inside.issuperset(graph.readers[node]) for node in inside.difference(outputs)))
    return inside


def _read(operands: Operands, problem: Mixer) -> Mixer:
    SIGNATURE.check(problem, operands)
    return problem.as_recorded
