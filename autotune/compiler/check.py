"""Compares each launch of a graph with the operations that it replaced, on the same inputs.

A whole function's result cannot tell a fault from rounding, which some models amplify a
hundredfold. One launch's result can.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from autotune.compiler import custom_kernels, executor, primitives
from autotune.compiler.graph import LAUNCH, Graph, Node, ordered
from autotune.compiler.passes import fusing
from autotune.compiler.passes.rules import Fusion, Rule
from autotune.dispatch import table
from autotune.errors import Fallback
from autotune.ops.problem import Problem

# GPUs multiply float32 as TF32, which rounds as float16 does.
_FINEST = 2.0**-10
# In units of the dtype's epsilon: the error in norm, and that of the worst element.
_ALLOWED = np.array([1.5, 12.0])
# Where rounding alone moves the result more, a launch may be this many times as far off.
_SENSITIVITY, _NUDGES = 3, 3
# The arrays that exist at once may take this share of the memory that the inputs do.
_MEMORY_SHARE = 0.02
_FREE = ("Reshape", "Transpose", "Broadcast", "Slice", "constant", "item")


class _Comparison(NamedTuple):
    """One output of one launch.

    Attributes:
        expected_from: Gives the replaced operations' result, after changing each operand.
    """

    problem: Problem
    found: mx.array
    expected: mx.array
    expected_from: Callable[[Callable[[mx.array], mx.array]], mx.array]


@dataclass(frozen=True, slots=True)
class Record:
    """The kernels that have been checked for one captured function, at any size of its inputs."""

    passed: set[object] = field(default_factory=set)
    failed: set[Problem] = field(default_factory=set)


def _unchecked(graph: Graph, passed: set[object]) -> dict[Node, object]:
    kernels = graph.of_kind(LAUNCH, "CustomKernel")
    keys = (n.arguments.fusion.problem.key if n.kind == LAUNCH else n.arguments[1] for n in kernels)
    return {node: key for node, key in zip(kernels, keys, strict=True) if key not in passed}


def _failures(
    graph: Graph, arrays: Sequence[mx.array], unchecked: Collection[Node]
) -> set[Problem]:
    """Give the problems whose launches are wrong, with a warning for each.

    Raises:
        Fallback: If the graph cannot be run, or a custom kernel needs its outputs filled first.
    """
    given = dict(zip(graph.inputs, arrays, strict=True))
    budget, used = _MEMORY_SHARE * sum(array.nbytes for array in arrays), 0
    waiting: list[_Comparison] = []
    wrong: set[Problem] = set()

    def lower(node: Node, inputs: list[Any]) -> Any:
        nonlocal used
        made = primitives.lower(node, inputs)
        if node.dtype is not None and node.kind not in _FREE:
            used += made.nbytes
        return made

    def checking(node: Node, inputs: list[Any]) -> Any:
        nonlocal used
        made = lower(node, inputs)
        if node.kind == "CustomKernel" and node in unchecked:
            _require_filled(node, inputs)
        elif node in unchecked:
            outputs = made if node.dtype is None else [made]
            waiting.extend(_comparisons(node.arguments.fusion, given, inputs, outputs, lower))
        if used > budget and waiting:
            wrong.update(_judge(waiting))
            used = 0
        return made

    def last(node: Node, inputs: list[Any]) -> Any:
        wrong.update(_judge(waiting))
        return None

    # The function's own outputs are left out, so that each copy of a cache is dropped at once.
    marks = [Node("mark", (), mx.bool_, (node,)) for node in unchecked]
    steps = {"mark": lambda node, inputs: None, "end": last}
    whole = Graph(graph.inputs, [*marks, Node("end", (), mx.bool_)])
    executor.build(whole, arrays, lambda node, inputs: steps.get(node.kind, checking)(node, inputs))
    for problem in wrong:
        table.warn(f"{problem} is not used here: it differed from the operations that it replaces")
    return wrong


def fuse(
    graph: Graph,
    found_by: Sequence[Rule],
    arrays: Callable[[], Sequence[mx.array]],
    record: Record,
) -> fusing.Fused:
    """Put in the winners whose launches pass their check on `arrays()`."""
    while True:
        fused = fusing.fuse(graph, found_by, record.failed)
        unchecked = _unchecked(fused.graph, record.passed)
        if not (unchecked and (wrong := _failures(fused.graph, arrays(), unchecked))):
            record.passed.update(unchecked.values())
            return fused
        record.failed.update(wrong)


def _require_filled(node: Node, inputs: Sequence[mx.array]) -> None:
    """A graph does not hold a kernel's `init_value`, so its results must not depend on one."""
    results = (custom_kernels.launch(node, inputs, value) for value in (0, 1))
    if not all(mx.array_equal(*pair, equal_nan=True) for pair in zip(*results, strict=True)):
        raise Fallback("it has a custom kernel that does not write all of its outputs")


def _comparisons(
    fusion: Fusion,
    given: dict[Node, mx.array],
    operands: Sequence[mx.array],
    outputs: Sequence[mx.array],
    lower: Callable[[Node, list[Any]], Any],
) -> Iterator[_Comparison]:
    """Each output is expected from the launch's other ones, so that a near tie upstream is free."""
    known = dict(zip((*fusion.operands, *fusion.outputs), (*operands, *outputs), strict=True))

    def value(node: Node, without: Node | None, change: Any = lambda array: array) -> mx.array:
        values = {each: array for each, array in known.items() if each is not without}
        for each in ordered([node], lambda n: () if n in values or n in given else n.inputs):
            if each in values:
                values[each] = change(values[each])
            elif each not in given:
                sources = [values.get(source, given.get(source)) for source in each.inputs]
                # What comes from the graph's inputs alone, as a mask does, serves every layer.
                alone = values.keys().isdisjoint(each.inputs)
                (given if alone else values)[each] = lower(each, sources)
        return values.get(node, given.get(node))

    for output, array in zip(fusion.outputs, outputs, strict=True):
        node = fusion.compared.get(output, output)
        found = array if node is output else value(node, None)
        yield _Comparison(fusion.problem, found, value(node, output), partial(value, node, output))


def _judge(comparisons: list[_Comparison]) -> set[Problem]:
    """Evaluate the comparisons, and empty their list."""
    errors = _errors([(each.found, each.expected) for each in comparisons])
    doubtful = (pair for pair in zip(comparisons, errors, strict=True) if not _is_small(pair[1]))
    wrong = {each.problem for each, error in doubtful if not _is_rounding(each, error)}
    comparisons.clear()
    return wrong


def agree(found: Sequence[mx.array], expected: Sequence[mx.array]) -> bool:
    """Say whether two lists of arrays are equal to rounding."""
    if [(a.shape, a.dtype) for a in found] != [(a.shape, a.dtype) for a in expected]:
        return False
    pairs = zip(found, expected, strict=True)
    floats = [pair for pair in pairs if pair[0].size and mx.issubdtype(pair[0].dtype, mx.floating)]
    return all(map(_is_small, _errors(floats)))


def _is_small(error: Any, allowed: Any = _ALLOWED) -> bool:
    return bool((error <= allowed).all())


def _is_rounding(comparison: _Comparison, error: Any) -> bool:
    """Say whether the replaced operations move as far when their operands are rounded anew."""
    nudged = (comparison.expected_from(partial(_nudged, seed)) for seed in range(_NUDGES))
    moved = np.max(_errors([(array, comparison.expected) for array in nudged]), axis=0)
    return _is_small(error, np.maximum(_ALLOWED, _SENSITIVITY * moved))


def _nudged(seed: int, array: mx.array) -> mx.array:
    """Move each element by about its last bit. A large array is a weight or a cache, and stays."""
    if not mx.issubdtype(array.dtype, mx.floating) or array.size > 2**22 or array.ndim < 2:
        return array
    noise = mx.random.uniform(-0.5, 0.5, array.shape, key=mx.random.key(seed))
    return (array * (1 + epsilon(array.dtype) * noise)).astype(array.dtype)


def epsilon(dtype: mx.Dtype) -> float:
    return max(float(mx.finfo(dtype).eps), _FINEST)


def _errors(pairs: Sequence[tuple[mx.array, mx.array]]) -> list[Any]:
    """Give each pair's two relative errors, in epsilons. Like pairs are reduced together."""
    alike = defaultdict(list)
    for index, (_, expected) in enumerate(pairs):
        alike[expected.shape, expected.dtype].append(index)
    reduced = []
    for (_, dtype), indices in alike.items():
        found, expected = (
            mx.concatenate([pairs[index][side] for index in indices], axis=0)
            .reshape(len(indices), -1)
            .astype(mx.float32)
            for side in (0, 1)
        )
        # Where stock's own result is not finite, there is nothing to compare with.
        finite = mx.isfinite(expected)
        size, gap = (mx.where(finite, mx.abs(each), 0) for each in (expected, found - expected))
        typical = mx.sqrt(mx.square(size).mean(1, keepdims=True)) + 1e-30
        in_norm = mx.sqrt(mx.square(gap / typical).mean(1))
        reduced.append(mx.stack([in_norm, (gap / (size + typical)).max(1)], 1) / epsilon(dtype))
    errors: Any = np.array(mx.concatenate(reduced)) if reduced else []
    by_index = dict(zip((i for each in alike.values() for i in each), errors, strict=True))
    return [by_index[index] for index in range(len(pairs))]
