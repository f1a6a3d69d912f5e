"""Cuts a graph into sections, each of which can be compiled and started by itself."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from autotune.compiler.graph import CONSTANT, Graph, Node

# A cut between a call with several results and their readers would hand every one of them on.
_SEVERAL = 100


def cut(whole: Graph, shares: Sequence[int]) -> list[Graph]:
    """Give sections in order, about as long as the `shares`, with few arrays between them."""
    outputs = set(whole.outputs)
    # Each section makes the constants that it reads.
    nodes = [node for node in whole.nodes if node.kind != CONSTANT or node in outputs]
    last_read = {source: index for index, node in enumerate(nodes) for source in node.inputs}
    crossing = _crossing(nodes, last_read)
    ends = [len(nodes) * share // sum(shares) for share in accumulate(shares)]
    reach = len(nodes) * min(shares) // sum(shares) // 3
    near = (range(end - reach, end + reach + 1) for end in ends[:-1])
    edges = {min(places, key=crossing.__getitem__) for places in near}
    last_read |= dict.fromkeys(outputs, len(nodes))
    sections = []
    for start, end in pairwise(sorted({0, *edges, len(nodes)})):
        made = dict.fromkeys(nodes[start:end])
        read = dict.fromkeys(source for node in made for source in node.inputs)
        inputs = [node for node in read if node not in made and node.kind != CONSTANT]
        sections.append(Graph(inputs, [node for node in made if last_read[node] >= end]))
    return sections


def _crossing(nodes: Sequence[Node], last_read: dict[Node, int]) -> list[int]:
    """Count, for each place, the arrays that are made before it and read from it on."""
    changes = [0] * (len(nodes) + 1)
    for index, node in enumerate(nodes):
        weight = _SEVERAL if node.dtype is None else 1
        changes[index + 1] += weight
        changes[last_read.get(node, index) + 1] -= weight
    return list(accumulate(changes))
