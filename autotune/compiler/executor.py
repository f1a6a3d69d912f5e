"""Runs a graph: from MLX's calls under `mx.compile`, or with our launches as CUDA graphs."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import mlx.core as mx

from autotune.backends import cuda, cuda_graph, shared_buffer
from autotune.backends.backend import Backend
from autotune.compiler import gc_pause, primitives
from autotune.compiler.graph import CONSTANT, Graph, Node
from autotune.compiler.passes import stretches
from autotune.dispatch import background, transforms
from autotune.errors import Fallback
from autotune.patching import hooks

Run = Callable[..., list[mx.array]]

TRANSFORMED = "it ran inside mx.compile, mx.grad or mx.vmap, or MLX cannot compile here"
NO_STRETCH = "too few of its launches follow one another for a CUDA graph"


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
    runs = [*(_started(compiled(section)) for section in sections[:-1]), compiled(sections[-1])]
    return _in_turn(whole, sections, runs)


def in_cuda_graphs(
    graph: Graph,
    dense: Collection[Node],
    backend: Backend,
    watch: cuda_graph.Watch = lambda arrays: None,
) -> Run:
    """Give a function that starts each stretch of our launches as one CUDA graph.

    Args:
        dense: Those of the graph's inputs that are never views with strides of their own.
        watch: If it can tell that no constant has moved, their addresses are not fed again.

    Raises:
        Fallback: If there is no such stretch, or the driver refuses one.
    """

    def are_dense(arrays: Sequence[mx.array]) -> Any:
        return background.waiting(partial(cuda_graph.are_dense, backend, arrays))

    def run_of(part: Graph, stretch: cuda_graph.Stretch | None) -> Run:
        return (
            background.waiting(partial(cuda_graph.Executable, backend, stretch, watch))
            if stretch
            else compiled(part)
        )

    try:
        whole, stages = stretches.cut(graph, dense, are_dense)
        if not any(stage.stretch for stage in stages):
            raise Fallback(NO_STRETCH)
        kernels: set[Any] = {p.launch.kernel for _, s in stages if s for p in s.launches}
        background.compile_all([partial(cuda.in_graph, kernel) for kernel in kernels])
        runs = [run_of(*stage) for stage in stages]
    except (RuntimeError, ImportError) as error:
        raise Fallback.after("its CUDA graph could not be built", error) from None
    return _in_turn(whole, [stage.graph for stage in stages], runs)


def _started(run: Run) -> Run:
    def start(*arrays: mx.array) -> list[mx.array]:
        mx.async_eval(outputs := run(*arrays))
        return outputs

    return start


def _in_turn(whole: Graph, parts: Sequence[Graph], runs: Sequence[Run]) -> Run:
    """Give a function that runs each part of a graph on what the parts before it have made."""
    constants = [node for node in whole.outputs if node.kind == CONSTANT]
    order = [*whole.inputs, *constants, *(node for part in parts for node in part.outputs)]
    places = {node: index for index, node in enumerate(order)}
    stages = [
        (run, [places[n] for n in part.inputs]) for run, part in zip(runs, parts, strict=True)
    ]
    results = [places[node] for node in whole.outputs]

    def run(*arrays: mx.array) -> list[mx.array]:
        values = [*arrays, *(node.arguments.__copy__() for node in constants)]
        for stage, wanted in stages:
            values += stage(*map(values.__getitem__, wanted))
        return list(map(values.__getitem__, results))

    return run
