"""Turns one token's rotation by tables of cosines and sines into MLX's own rotation.

mlx-vlm spells a rotation so, since each frequency may follow another axis of an image. That is a
dozen launches for queries and keys, and no rule would see a rotation in it.
"""

from functools import cache
from typing import Any

import mlx.core as mx

from autotune.backends.backend import Shape
from autotune.compiler import capture
from autotune.compiler.graph import INPUT, Graph, Node, call
from autotune.compiler.passes import rules
from autotune.compiler.passes.simplify import simplify


def as_rotations(graph: Graph) -> Graph:
    if not graph.of_kind("Cos"):
        return graph
    frequencies: dict[Node, Node] = {}

    def make(node: Node, inputs: tuple[Node, ...]) -> Node:
        if not (found := _operands(node := node.with_inputs(inputs))):
            return node
        x, angles = found
        # At position 1, the angle of a pair is the reciprocal of what MLX calls its frequency.
        like = Node(INPUT, (angles.size,), mx.float32)
        freqs = frequencies.setdefault(angles, call("frequencies", _inverse, like, angles=angles))
        how = {"traditional": False, "base": None, "scale": 1.0, "offset": 1, "freqs": freqs}
        return call(capture.ROPE, _rotated, node, a=x, dims=2 * angles.size, **how)

    return graph.rewrite(make)


def _operands(node: Node) -> list[Node] | None:
    """Give the heads and the angles, if the node is `_by_tables` of one token."""
    one_token = len(node.shape) == 4 and node.shape[0] == node.shape[2] == 1
    if not (one_token and node.kind == "Concatenate" and node.inputs[0].kind == "Add"):
        return None
    if not (dims := node.inputs[0].shape[-1]) or dims % 2:
        return None
    pattern = _pattern(node.shape, node.dtype, dims)
    pairs = rules.paired(pattern.outputs[0], node, {})
    if pairs is None or any(pairs[each].shape != each.shape for each in pattern.inputs):
        return None
    return [pairs[each] for each in pattern.inputs]


@cache
def _pattern(shape: Shape, dtype: mx.Dtype, dims: int) -> Graph:
    arrays = mx.zeros(shape, dtype), mx.zeros((1, 1, dims // 2))
    return simplify(capture.capture(_by_tables, arrays))


def _by_tables(x: mx.array, angles: mx.array) -> list[mx.array]:
    half, twice = angles.size, mx.concatenate([angles, angles], -1)
    cos, sin = ((table(twice) * 1.0).astype(x.dtype)[:, None] for table in (mx.cos, mx.sin))
    pairs = x[..., : 2 * half]
    turned = mx.concatenate([-pairs[..., half:], pairs[..., :half]], -1)
    return [mx.concatenate([pairs * cos + turned * sin, x[..., 2 * half :]], -1)]


def _inverse(angles: mx.array) -> mx.array:
    return 1 / angles.flatten()


def _rotated(a: mx.array, dims: int, **how: Any) -> mx.array:
    return mx.fast.rope(a, dims, **how)
