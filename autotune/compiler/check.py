"""Compares each launch of a graph with the operations that it replaced, on the same inputs.

A whole function's result cannot tell a fault from rounding, which some models amplify a
hundredfold. One launch's result can.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from autotune.compiler import custom_kernels, executor, primitives
from autotune.compiler.capture import ATTENTION
from autotune.compiler.graph import LAUNCH, Graph, Node, ordered
from autotune.compiler.passes import fusing
from autotune.compiler.passes.rules import Fusion, Rule
from autotune.dispatch import background, dispatcher, receipts
from autotune.errors import Fallback, warn
from autotune.ops.problem import Problem

# GPUs multiply float32 as TF32, which rounds as float16 does.
_FINEST = 2.0**-10
# In units of the dtype's epsilon: the error in norm, and that of the worst element.
_ALLOWED = np.array([1.5, 12.0])
# Where rounding alone moves the result more, a launch may be this many times as far off.
_SENSITIVITY, _NUDGES = 3, 3
# The arrays that exist at once may take this share of the memory that the inputs do.
_MEMORY_SHARE = 0.02
_MARK = "mark"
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
    """The kernels that have been checked for one captured function, at any size of its inputs.

    Attributes:
        name: A digest of the function and its weights. With one, passes are kept on disk too.
    """

    name: str | None = None
    passed: set[object] = field(default_factory=set)
    failed: set[Problem] = field(default_factory=set)

    def has(self, fact: object) -> bool:
        if fact not in self.passed and self.name and receipts.exists(self._receipt(fact)):
            self.passed.add(fact)
        return fact in self.passed

    def add(self, facts: set[object]) -> None:
        self.passed.update(facts)
        for fact in facts if self.name else ():
            receipts.keep(self._receipt(fact))

    def _receipt(self, fact: object) -> str:
        return receipts.name(self.name, fact)


def _unchecked(graph: Graph, record: Record) -> dict[Node, set[object]]:
    """Give the kernels to check, each with what its passing would show.

    Once every launch of a rule has passed, a new size of it needs only its first launch checked.
    """
    found: dict[Node, set[object]] = {}
    has, identify, sampled = cache(record.has), cache(identity), set()
    for node in graph.of_kind("CustomKernel"):
        if not has(node.arguments[1]):
            found[node] = {node.arguments[1]}
    for node in graph.of_kind(LAUNCH):
        fusion = node.arguments.fusion
        kernel, rule = identify(fusion.problem), (fusion.problem.operation, len(fusion.replaces))
        if not has(kernel) and not (has(rule) and kernel in sampled):
            found[node] = {kernel, rule}
            sampled.add(kernel)
    return found


def identity(problem: Problem) -> object:
    """Name the kernel that runs a problem. A winner that is tuned anew is another."""
    entry = dispatcher.active_table().choose(problem).winner
    return problem.key, entry and (entry.source, entry.created, str(entry.environment))


class _Run:
    """Runs a graph once, eagerly, as far as its unchecked kernels, and compares each on the way."""

    def __init__(
        self, graph: Graph, arrays: Sequence[mx.array], unchecked: Collection[Node]
    ) -> None:
        self._unchecked, self._given = unchecked, dict(zip(graph.inputs, arrays, strict=True))
        self._budget, self._used = _MEMORY_SHARE * sum(array.nbytes for array in arrays), 0
        self._waiting: list[_Comparison] = []
        self._lengths: dict[Node, int] = {}
        self.wrong: set[Problem] = set()
        # The function's own outputs are left out, so that each copy of a cache is dropped at once.
        marks = [Node(_MARK, (), mx.bool_, (node,)) for node in unchecked]
        executor.build(Graph(graph.inputs, [*marks, Node(_MARK, (), mx.bool_)]), arrays, self._step)

    def _step(self, node: Node, inputs: list[Any]) -> Any:
        made: Any = None if node.kind == _MARK else self._lower(node, inputs)
        if node.kind == "CustomKernel" and node in self._unchecked:
            _require_filled(node, inputs)
        elif node in self._unchecked:
            outputs = made if node.dtype is None else [made]
            self._waiting += self._comparisons(node.arguments.fusion, inputs, outputs)
        last = node.kind == _MARK and not node.inputs
        if self._waiting and (last or self._used > self._budget):
            self.wrong |= _judge(self._waiting)
            self._waiting, self._used = [], 0
        return made

    def _lower(self, node: Node, inputs: list[Any]) -> Any:
        made = primitives.lower(node, inputs)
        if node.dtype is not None and node.kind not in _FREE:
            self._used += made.nbytes
        return made

    def _comparisons(
        self, fusion: Fusion, operands: Sequence[mx.array], outputs: Sequence[mx.array]
    ) -> Iterator[_Comparison]:
        """Expect each output from the launch's other ones, so that a near tie upstream is free."""
        known = dict(zip((*fusion.operands, *fusion.outputs), (*operands, *outputs), strict=True))
        # A rule may take an array in a shape that the replaced operations never give it.
        for node in (node for node in fusion.operands if node.kind == "Reshape"):
            known.setdefault(node.inputs[0], known[node].reshape(node.inputs[0].shape))
        for output, array in zip(fusion.outputs, outputs, strict=True):
            node = fusion.compared.get(output, output)
            found = array if node is output else self._value(node, known)
            expected = partial(
                self._value, node, {n: a for n, a in known.items() if n is not output}
            )
            yield _Comparison(fusion.problem, found, expected(), expected)

    def _value(self, node: Node, known: dict[Node, mx.array], change: Any = None) -> mx.array:
        """Make a node of the unfused graph from the known ones, after any change to each."""
        given, values = self._given, known.copy()
        for each in ordered([node], lambda n: () if n in known or n in given else n.inputs):
            if each in known:
                values[each] = change(known[each]) if change else known[each]
            elif each not in given:
                sources = [values.get(source, given.get(source)) for source in each.inputs]
                made = self._lower(*self._without_spare_keys(each, sources))
                # What comes from the graph's inputs alone, as a mask does, serves every layer.
                (given if values.keys().isdisjoint(each.inputs) else values)[each] = made
        return values.get(node, given.get(node))

    def _without_spare_keys(self, node: Node, arrays: list[Any]) -> tuple[Node, list[Any]]:
        """Read attention under a mask that is causal over its first keys as attention over those.

        That is the call that stock makes. With a mask, CUDA would first load cuBLAS or plan cuDNN.
        """
        mask = node.argument("mask") if node.kind == ATTENTION else None
        if type(mask) is not Node or mask.dtype != mx.bool_ or len(mask.shape) != 2:
            return node, arrays
        if mask not in self._lengths:
            self._lengths[mask] = _causal_length(np.array(arrays[node.inputs.index(mask)]))
        if not (length := self._lengths[mask]) or mask.shape[0] != node.shape[2]:
            return node, arrays
        named = node.arguments.named | {"mask": "causal"}
        cut = {named["k"].position, named["v"].position}
        arrays = [a[:, :, :length] if index in cut else a for index, a in enumerate(arrays)]
        return replace(node, arguments=node.arguments._replace(named=named)), arrays


def _causal_length(mask: Any) -> int:
    """Give the keys over which a mask is causal, if it hides all others, or else 0."""
    rows, length = len(mask), int(mask[-1].sum())
    causal = np.tri(rows, mask.shape[1], length - rows, bool)
    return length if length >= rows and (mask == causal).all() else 0


def fuse(
    graph: Graph,
    found_by: Sequence[Rule],
    arrays: Callable[[], Sequence[mx.array]],
    record: Record,
) -> fusing.Fused:
    """Put in the winners whose launches pass their check on `arrays()`, and warn of the others.

    Raises:
        Fallback: If the graph cannot be run, or a custom kernel needs its outputs filled first.
    """
    while True:
        fused = fusing.fuse(graph, found_by, record.failed)
        background.require_every_plan()
        if passes(fused.graph, arrays, record):
            return fused


def passes(graph: Graph, arrays: Callable[[], Sequence[mx.array]], record: Record) -> bool:
    """Check the launches that the record does not cover, add the outcome to it, and warn."""
    unchecked = _unchecked(graph, record)
    if not (unchecked and (wrong := _Run(graph, arrays(), unchecked).wrong)):
        record.add(set[object]().union(*unchecked.values()))
        return True
    record.failed.update(wrong)
    for problem in wrong:
        warn(f"{problem} is not used: it differed from the operations that it replaces")
    return False


def _require_filled(node: Node, inputs: Sequence[mx.array]) -> None:
    """A graph does not hold a kernel's `init_value`, so its results must not depend on one."""
    results = (custom_kernels.launch(node, inputs, value) for value in (0, 1))
    if not all(mx.array_equal(*pair, equal_nan=True) for pair in zip(*results, strict=True)):
        raise Fallback("it has a custom kernel that does not write all of its outputs")


def _judge(comparisons: list[_Comparison]) -> set[Problem]:
    """Evaluate the comparisons, and give the problems of those that fail."""
    errors = _errors([(each.found, each.expected) for each in comparisons])
    doubtful = (pair for pair in zip(comparisons, errors, strict=True) if not _is_small(pair[1]))
    return {each.problem for each, error in doubtful if not _is_rounding(each, error)}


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
