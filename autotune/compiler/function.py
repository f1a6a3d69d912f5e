"""`autotune.compile`: `mx.compile`, with fusions and winners."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial, wraps
from itertools import count
from typing import Any, TypeVar, cast

import mlx.core as mx

from autotune import stock
from autotune.compiler import capture, check, custom_kernels, executor, trees
from autotune.compiler.graph import CONSTANT, INPUT, Graph, Node
from autotune.compiler.passes import fusing, layouts
from autotune.compiler.passes.simplify import simplify
from autotune.dispatch import dispatcher, probes, thread_exit
from autotune.errors import Fallback
from autotune.patching.patcher import bracket

F = TypeVar("F", bound=Callable[..., Any])

UNFUSED = "a compiled function runs as it is"
_serials = count()
# Only one capture at a time may switch MLX's compiling off and on.
_lock = threading.RLock()


def compile(fun: F, inputs: object = None, outputs: object = None) -> F:
    """Do what `mx.compile` does, and put fusions and winners in the graph. Also a decorator.

    A function that cannot be captured is compiled by MLX alone, and `stats()` gives the reason.

    Args:
        inputs: Lists or dictionaries of arrays that `fun` reads, and that may change between calls.
        outputs: Those that `fun` changes.
    """
    # The call in progress: its arguments, and the arrays of `inputs` that MLX will swap out.
    real: ContextVar[Any] = ContextVar("real")

    def body(marker: mx.array, serial: int, /, *arguments: Any, **keywords: Any) -> Any:
        thread_exit.note()
        run = partial(fun, *arguments, **keywords)
        if not (probes.is_placeholder(marker) and _may_gain()):
            return run()
        given = trees.arrays((arguments, keywords, inputs))
        undo = _snapshot((arguments, keywords, inputs, outputs))
        try:
            return _fused(run, given, trees.arrays(real.get()), outputs)
        except Fallback as fallback:
            undo()
            dispatcher.tally(f"{UNFUSED}: {fallback.reason}").fallback += 1
            return run()

    # Each thread caches traces by the function's address, which a later function may reuse.
    compiled, serial = stock.compile(body, inputs, outputs), next(_serials)

    @wraps(fun)
    def call(*arguments: Any, **keywords: Any) -> Any:
        token = real.set((arguments, keywords, inputs and trees.arrays(inputs)))
        try:
            return compiled(probes.scalar(), serial, *arguments, **keywords)
        finally:
            real.reset(token)

    return cast(F, call)


def _may_gain() -> bool:
    return dispatcher.counting or dispatcher.current_table().has_winners()


def _fused(
    run: Callable[[], Any], given: list[mx.array], real: list[mx.array], state: object
) -> Any:
    """Capture a call on MLX's placeholders, and give its result from the graph with winners."""
    if len(real) != len(given):
        raise Fallback("its arguments are not lists, tuples and dictionaries of arrays")
    placeholders = [array.__copy__() for array in given]
    results: list[Any] = []

    def captured() -> list[mx.array]:
        results.append(run())
        return [*placeholders, *trees.arrays((results, state))]

    # A compiled function that is called on constants alone would keep this capture's markers.
    with _lock:
        whole = bracket(
            mx.disable_compile, partial(capture.capture, captured, []), mx.enable_compile
        )
    graph = layouts.mark(simplify(_with_inputs(whole, len(given))), real)
    if graph.of_kind("CustomKernel"):
        custom_kernels.require_no_stored_initial_value()
    fused = check.fuse(graph, fusing.general_rules(), lambda: real, check.Record())
    made = executor.build(fused.graph, placeholders)
    fused.count()
    # MLX reads the result and the state through these very handles.
    for handle, node, array in zip(
        trees.arrays((results, state)), graph.outputs, made, strict=True
    ):
        if node.kind != CONSTANT:
            handle[...] = array
    return results[0]


def _with_inputs(whole: Graph, count: int) -> Graph:
    """Make inputs of the first outputs, which are placeholders that the exporter took as given."""
    given = whole.outputs[:count]
    inputs = [Node(INPUT, node.shape, node.dtype) for node in given]
    return Graph(given, whole.outputs[count:]).rewrite(Node.with_inputs, inputs=inputs)


def _snapshot(tree: Any) -> Callable[[], None]:
    """Give a function that undoes whatever is done to the tree's containers and arrays."""
    saved = [(each, _copy(each)) for each in _mutable(tree)]

    def undo() -> None:
        for holder, held in saved:
            if isinstance(holder, dict):
                holder.clear()
                dict.update(holder, held)
            else:
                holder[... if isinstance(holder, mx.array) else slice(None)] = held

    return undo


def _mutable(tree: Any) -> Iterator[Any]:
    if isinstance(tree, dict | list | mx.array):
        yield tree
    for part in trees.parts(tree) or ():
        yield from _mutable(part)


def _copy(value: Any) -> Sequence[Any] | dict[Any, Any] | mx.array:
    return value.__copy__() if isinstance(value, mx.array) else value.copy()
