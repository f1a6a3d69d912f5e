"""Cuts a graph into stretches of our own kernels and what MLX runs between, and plans buffers."""

from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from itertools import compress
from math import prod
from typing import Any, NamedTuple

import mlx.core as mx

from autotune.backends.cuda_graph import Placed, Pointer, Stretch
from autotune.compiler.graph import CONSTANT, ITEM, Call, Graph, Node, Operand, call, constant
from autotune.compiler.passes import kernels
from autotune.compiler.passes.kernels import KERNEL

# Passing from MLX's stream to a graph and back costs the host as much as this many launches.
LEAST_LAUNCHES = 16
# What MLX's own buffers are aligned to.
ALIGNMENT = 256
# A launch would wait on memory for an array this small, which L2 can be asked for ahead of time.
_SMALL_BYTES = 2**20

# Arrays end to end along their first axis. A stretch has its kernels write them so.
_JOINED = "joined"
_DENSE = "dense"

# One result of a kernel's node, by its place among them.
Buffer = tuple[Node, int]
Place = Callable[[Node], Any]
Density = Callable[[Sequence[mx.array]], Sequence[bool]]


class Stage(NamedTuple):
    """A part of a graph that runs at once: a stretch, or with none, a graph for MLX."""

    graph: Graph
    stretch: Stretch | None = None


def joined(nodes: Sequence[Node]) -> Node:
    """Join like arrays along their first axis, so that the host handles one in their place."""
    shape = (len(nodes) * nodes[0].shape[0], *nodes[0].shape[1:])
    named = {"arrays": list(map(Operand, range(len(nodes))))}
    return Node(_JOINED, shape, nodes[0].dtype, tuple(nodes), Call(_end_to_end, named))


def _end_to_end(arrays: list[mx.array]) -> mx.array:
    return mx.concatenate(arrays)


def cut(graph: Graph, dense: Collection[Node], are_dense: Density) -> tuple[Graph, list[Stage]]:
    """Give the graph with its plans opened, and its stages in order.

    Args:
        dense: Those of its inputs that are never views with strides of their own.
        are_dense: Says which of some constants are not.
    """
    graph = kernels.opened(graph)
    graph, constants = _with_dense_constants(graph, are_dense)
    place = cache(partial(_place, {*dense, *constants}))
    graph = _with_dense_operands(graph, place)
    turns = _turns(graph, place)
    members = defaultdict(list)
    for node in graph.nodes:
        if node in turns:
            members[turns[node]].append(node)
    needed, stages = dict.fromkeys(graph.outputs), list[Stage]()
    for turn, nodes in sorted(members.items(), reverse=True):
        results = [node for node in nodes if node in needed]
        stage = _stretch(nodes, results, place) if turn % 2 else _for_mlx(nodes, results)
        needed |= dict.fromkeys(stage.graph.inputs)
        stages.append(stage)
    return graph, [stage for stage in stages[::-1] if stage.graph.outputs]


def _with_dense_constants(graph: Graph, are_dense: Density) -> tuple[Graph, list[Node]]:
    """Copy once each small view that a kernel reads, and list the kernels' dense constants."""
    every = set(graph.of_kind(CONSTANT))
    read = (_place(every, source) for node in graph.of_kind(KERNEL) for source in node.inputs)
    constants = [node for node in dict(filter(None, read)) if node in every]
    answers = are_dense([node.arguments for node in constants])
    copies = {
        node: constant(mx.contiguous(node.arguments))
        for node, is_dense in zip(constants, answers, strict=True)
        if not is_dense and node.arguments.nbytes <= _SMALL_BYTES
    }
    if copies:
        mx.eval([node.arguments for node in copies.values()])
        graph = graph.rewrite(lambda node, inputs: copies.get(node) or node.with_inputs(inputs))
    return graph, [*compress(constants, answers), *copies.values()]


def _is_result(node: Node) -> bool:
    return node.kind == ITEM and node.inputs[0].kind == KERNEL


def _place(dense: Collection[Node], node: Node) -> tuple[Node, int] | None:
    """Give the dense array in which this one lies and its first byte, if there is one."""
    offset = 0
    while not (node in dense or node.kind == _DENSE or _is_result(node)):
        if not (view := kernels.as_view(node)):
            return None
        node, offset = view[0], offset + view[1]
    return node, offset


def _with_dense_operands(graph: Graph, place: Place) -> Graph:
    """Have MLX copy each operand that may be a view. A feed's own copy would be freed too soon."""

    @cache
    def operand(node: Node) -> Node:
        return node if place(node) else call(_DENSE, _contiguous, node, array=node)

    def make(node: Node, inputs: tuple[Node, ...]) -> Node:
        return node.with_inputs(tuple(map(operand, inputs)) if node.kind == KERNEL else inputs)

    return graph.rewrite(make)


def _contiguous(array: mx.array) -> mx.array:
    return mx.contiguous(array)


def _turns(graph: Graph, place: Place) -> dict[Node, int]:
    """Give each node the earliest turn that it can have. MLX has the even ones, stretches the odd.

    A stretch takes its kernels' results alone. It finds views of them by their offsets.
    """
    turns: dict[Node, int] = {}
    counts = defaultdict[int, int](int)
    for node in graph.nodes:
        if node.kind == KERNEL:
            turns[node] = max((turns.get(place(n)[0], 0) for n in node.inputs), default=0) | 1
            counts[turns[node]] += 1
        elif node.kind != CONSTANT:
            before = {turns.get(source, 0) for source in node.inputs}
            in_place = node.kind == _JOINED and len(before) == 1
            in_place = in_place and all(
                _is_result(n) and graph.readers[n] == [node] for n in node.inputs
            )
            latest = max(before, default=0)
            turns[node] = latest if in_place or _is_result(node) else latest + latest % 2
    # A short stretch is left to MLX, which joins its turns before and after.
    kept, last = {}, 0
    for turn in range(max(turns.values(), default=0) + 1):
        last += turn > 0 and counts[(turn - 1) | 1] >= LEAST_LAUNCHES
        kept[turn] = last
    return {node: kept[turn] for node, turn in turns.items()}


def _for_mlx(nodes: Sequence[Node], results: Sequence[Node]) -> Stage:
    made = set(nodes)
    loose = Graph([s for node in nodes for s in node.inputs if s not in made], results)
    read = dict.fromkeys(source for node in loose.nodes for source in node.inputs)
    return Stage(Graph([n for n in read if n not in made and n.kind != CONSTANT], results))


def _stretch(nodes: Sequence[Node], results: Sequence[Node], place: Place) -> Stage:
    """Give every array of these kernels a slot, or a place in the scratch buffer."""
    calls = {node: list(map(place, node.inputs)) for node in nodes if node.kind == KERNEL}
    made = set(nodes)
    given = dict.fromkeys(n for places in calls.values() for n, _ in places if n not in made)
    constants = [node for node in given if node.kind == CONSTANT]
    inputs = [node for node in given if node.kind != CONSTANT]
    slots = {node: slot for slot, node in enumerate(constants + inputs)}
    homes: dict[Buffer, tuple[int, int]] = {}
    for slot, result in enumerate(results, len(slots) + 1):
        parts = result.inputs if result.kind == _JOINED else [result]
        homes |= {_buffer(n): (slot, at * _bytes(_buffer(n))) for at, n in enumerate(parts)}
    lives: dict[Buffer, list[int]] = {}
    for time, (node, places) in enumerate(calls.items()):
        lives |= {(node, at): [time, time] for at in range(len(node.results))}
        for source, _ in places:
            if source in made:
                lives[_buffer(source)][1] = time
    offsets, size = plan_scratch(
        {
            each: (life[0], life[1], _bytes(each))
            for each, life in lives.items()
            if each not in homes
        }
    )
    homes |= {buffer: (len(slots), offset) for buffer, offset in offsets.items()}

    def own(buffer: Buffer, offset: int = 0) -> Pointer:
        return Pointer(homes[buffer][0], homes[buffer][1] + offset)

    def pointer(node: Node) -> Pointer:
        (source, offset), size = place(node), node.size * node.dtype.size
        if source in made:
            return own(_buffer(source), offset)
        return Pointer(slots[source], offset, size * (size <= _SMALL_BYTES))

    launches = []
    for node, places in calls.items():
        launch: Any = kernels.launch_of(node)
        written = (own((node, at)) for at in range(len(node.results)))
        overlaps = made.isdisjoint(places[at][0] for at in launch.kernel.read_early)
        launches.append(Placed(launch, [*map(pointer, node.inputs), *written], overlaps))
    outputs = [((size + ALIGNMENT,), mx.uint8), *((node.shape, node.dtype) for node in results)]
    stretch = Stretch(launches, [node.arguments for node in constants], len(inputs), outputs)
    return Stage(Graph(inputs, results), stretch)


def _buffer(result: Node) -> Buffer:
    return result.inputs[0], result.arguments


def _bytes(buffer: Buffer) -> int:
    shape, dtype = buffer[0].results[buffer[1]]
    return int(prod(shape) * dtype.size)


def plan_scratch(lives: Mapping[Any, tuple[int, int, int]]) -> tuple[dict[Any, int], int]:
    """Give each buffer the lowest offset that is free all its life, and the bytes for them all.

    Args:
        lives: In order of birth, the first and last launch that uses each buffer, and its bytes.
    """
    offsets, most = {}, 0
    alive: list[tuple[int, int, int]] = []
    for buffer, (first, last, size) in lives.items():
        alive, offset = [each for each in alive if each[2] >= first], 0
        for start, end, _ in alive:
            if offset + size <= start:
                break
            offset = end
        offsets[buffer], end = offset, offset + size + -size % ALIGNMENT
        insort(alive, (offset, end, last))
        most = max(most, end)
    return offsets, most
