"""Cuts a rebuilt step into sections, each of which can be compiled and started by itself."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from autotune.compiler.graph import Node
from autotune.compiler.rebuilding import Recipe, Section


def cut(whole: Section, shares: Sequence[int]) -> list[Section]:
    """In order, with lengths that are about as the `shares` are, and few arrays between them."""
    recipes = whole.recipes
    last_read = {node: index for index, recipe in enumerate(recipes) for node in recipe.read}
    crossing = _crossing(recipes, last_read)
    ends = [len(recipes) * share // sum(shares) for share in accumulate(shares)]
    reach = len(recipes) * min(shares) // sum(shares) // 3
    near = (range(end - reach, end + reach + 1) for end in ends[:-1])
    edges = {min(places, key=crossing.__getitem__) for places in near}
    last_read |= dict.fromkeys(whole.outputs, len(recipes))
    sections = []
    for start, end in pairwise(sorted({0, *edges, len(recipes)})):
        made = dict.fromkeys(node for recipe in recipes[start:end] for node in recipe.nodes)
        read = dict.fromkeys(node for recipe in recipes[start:end] for node in recipe.read)
        inputs = [node for node in read if node not in made]
        outputs = [node for node in made if last_read.get(node, 0) >= end]
        sections.append(Section(inputs, recipes[start:end], outputs))
    return sections


def _crossing(recipes: Sequence[Recipe], last_read: dict[Node, int]) -> list[int]:
    """For each place, how many arrays are made before it and read from it on."""
    counts, live = [], list[Node]()
    for index, recipe in enumerate(recipes):
        live = [node for node in live if last_read.get(node, 0) >= index]
        counts.append(len(live))
        live += recipe.nodes
    return counts
