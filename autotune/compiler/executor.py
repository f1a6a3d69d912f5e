"""Runs a graph on any device, by building it from MLX's calls under `mx.compile`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx

from autotune.backends import shared_buffer
from autotune.compiler import gc_pause, primitives
from autotune.compiler.graph import Graph, Node
from autotune.dispatch import transforms
from autotune.errors import Fallback
from autotune.patching import hooks

Run = Callable[..., list[mx.array]]

TRANSFORMED = "it ran inside mx.compile, mx.grad or mx.vmap, or MLX cannot compile here"


def build(
    graph: Graph,
    arrays: Sequence[mx.array],
    lower: Callable[[Node, list[Any]], Any] = primitives.lower,
) -> list[mx.array]:
    """Give the graph's lazy outputs for these inputs. It holds no array longer than it must.

    Raises:
        Fallback: If a node cannot be made.
    """

    def walk() -> list[mx.array]:
        values: dict[Node, Any] = dict(zip(graph.inputs, arrays, strict=True))
        readers = graph.readers
        with shared_buffer.tracking():
            for node in graph.nodes:
                values[node] = lower(node, [values[source] for source in node.inputs])
                for source in node.inputs:
                    if readers[source][-1] is node:
                        values.pop(source, None)
        return [values[node] for node in graph.outputs]

    try:
        return hooks.unhooked(partial(gc_pause.during, walk))
    except Fallback:
        raise
    except Exception as error:  # MLX or a kernel's compiler may raise anything.
        raise Fallback.after("its graph could not be built", error) from None


def compiled(graph: Graph) -> Run:
    """Give the graph as a function, which runs none of our Python after its first call.

    MLX traces it again for another thread or stream. The arrays of an outer transform are refused.
    """

    def run(arrays: Sequence[mx.array], transformed: bool) -> list[mx.array]:
        if transformed:
            raise Fallback(TRANSFORMED, lasting=False)
        return build(graph, arrays)

    return transforms.traced(run)


def pipelined(whole: Graph, sections: Sequence[Graph]) -> Run:
    """Give a function that starts each section on the device while it builds the next."""
    places = {node: index for index, node in enumerate(whole.inputs)}
    stages = []
    for section in sections:
        stages.append((compiled(section), [places[node] for node in section.inputs]))
        places |= {node: index for index, node in enumerate(section.outputs, len(places))}
    results = [places[node] for node in whole.outputs]

    def run(*arrays: mx.array) -> list[mx.array]:
        values, made = list(arrays), list[mx.array]()
        for stage, wanted in stages:
            if made:
                mx.async_eval(made)
            values += (made := stage(*map(values.__getitem__, wanted)))
        return list(map(values.__getitem__, results))

    return run
