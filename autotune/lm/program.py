"""Makes a captured step, at one capacity of its buffers, into a function with winners in it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import mlx.core as mx

from autotune import backends
from autotune.compiler import check, executor
from autotune.compiler.graph import LAUNCH, Graph
from autotune.compiler.passes import fusing, sections
from autotune.compiler.passes.fusing import Fused
from autotune.compiler.passes.rules import Rule
from autotune.dispatch import background, dispatcher
from autotune.errors import Fallback
from autotune.families import registry
from autotune.lm import caches, cuda_graphs
from autotune.lm.standins import WRITE
from autotune.ops.append.problem import Append
from autotune.ops.problem import Problem

# The device idles while the host builds the first section, and the host while the last one runs.
_SHARES = (2, 2, 3, 4, 5, 6, 6, 4)
# Each section costs the host about as much as one more layer.
LEAST_LAYERS = 3

Arrays = Callable[[bool], Sequence[mx.array]]


@dataclass(frozen=True, slots=True)
class Program:
    """A step that is ready to run.

    Attributes:
        paged: Whether it adds its rows to pages, and not to the buffers.
        shares: The sizes of its sections, if `run` starts each but the last on the device.
        masked: Whether it reads a whole buffer under a mask, for want of a winner for attention.
        fixed: How many of the model's weights it holds as constants.
        joined: Whether it takes and gives the pages of each group of caches as one array.
        why_no_graph: Why its launches do not run as a CUDA graph, or None if they do.
    """

    run: executor.Run
    fused: Fused
    paged: bool
    shares: Sequence[int]
    masked: bool
    fixed: int
    joined: bool = False
    why_no_graph: str | None = "it was not asked to"

    def unfixed(self) -> "Program":
        """Give the same program with all of the weights as inputs."""
        run = _runnable(self.fused.graph, self.shares)
        return replace(self, run=run, fixed=0, joined=False, why_no_graph="its weights change")


def _runnable(graph: Graph, shares: Sequence[int]) -> executor.Run:
    if shares:
        return executor.pipelined(graph, sections.cut(graph, shares))
    return executor.compiled(graph)


def starts_early(tokens: int) -> bool:
    """Say whether a step should be started before the program asks for its result.

    On CUDA nothing runs until the step is built and 100 launches have been issued. Steps of one
    token overlap, but a generator waits for each step that checks a draft.
    """
    return tokens > 1 and caches.on_cuda()


def rules_for(paged: bool) -> Sequence[Rule]:
    from autotune.lm import cache_passes

    rules = cache_passes.bounded_attention, *fusing.general_rules()
    return (cache_passes.appending, *rules) if paged else rules


def with_pages(graph: Graph, layout: caches.Layout) -> Graph | None:
    """Give the step in the form that appends to pages, if a family could launch that here."""
    from autotune.lm import cache_passes

    backend = dispatcher.current_table().backend or backends.current()
    if not registry.serving(backend.name, Append.operation):
        return None
    layers = sum(len(group.members) for group in layout.groups if group.adapter.parts == 1)
    return cache_passes.paged(graph, layers)


def _fused(
    graph: Graph, layout: caches.Layout, arrays: Arrays, record: check.Record, may_page: bool
) -> Fused:
    """Fuse a step with pages if every layer then has a winner that appends, and else without."""
    unserved = Counter[Problem]()
    if paged := may_page and with_pages(graph, layout):
        pages = len(paged.inputs) - len(graph.inputs)
        winners, _, unserved = fusing.choose(paged, rules_for(True)[:1], record.failed)
        if len(winners) == 2 * pages:
            fused = check.fuse(paged, rules_for(True), lambda: arrays(True), record)
            if _count(fused.tuned, Append.operation) >= pages:
                return fused
    fused = check.fuse(graph, rules_for(False), lambda: arrays(False), record)
    return replace(fused, missed=fused.missed + unserved)


def _grown(earlier: Program, graph: Graph, arrays: Arrays, record: check.Record) -> Fused | None:
    from autotune.lm import growth

    fused = growth.grown(earlier.fused, graph.inputs, record.failed)
    background.require_every_plan()
    passes = fused and check.passes(fused.graph, lambda: arrays(earlier.paged), record)
    return fused if passes else None


def prepare(
    graph: Graph,
    earlier: Program | None,
    layout: caches.Layout,
    tokens: int,
    arrays: Arrays,
    record: check.Record,
    may_page: bool,
    fixed: Mapping[int, mx.array],
    in_graph: bool = False,
) -> Program:
    """Fuse and check a step.

    Args:
        earlier: The same step at another capacity, whose fusions may serve.
        arrays: Gives its real inputs, with empty pages or with none.
        fixed: By their places, the inputs that the program holds itself, and is not given.
        in_graph: Whether to run its launches as a CUDA graph, if they can be.
    """
    fused = earlier and _grown(earlier, graph, arrays, record)
    fused = fused or _fused(graph, layout, arrays, record, may_page)
    is_paged = len(fused.graph.inputs) > len(graph.inputs)
    writes = fused.graph.of_kind(WRITE)
    masked = any(r and r.kind != LAUNCH for node in writes for r in fused.graph.readers[node])
    # MLX writes a buffer in place only once the step's inputs have been let go.
    early = starts_early(tokens) and not writes
    shares = _SHARES[-max(1, len(layout.places) // LEAST_LAYERS) :] if early else ()
    run = _runnable(bound := fused.graph.bind(fixed), shares)
    ready = Program(run, fused, is_paged, shares, masked, len(fixed))
    if not in_graph:
        return ready

    def given() -> list[mx.array]:
        return [array for at, array in enumerate(arrays(is_paged)) if at not in fixed]

    try:
        run, joined = cuda_graphs.build(bound, run, layout, given, record)
    except Fallback as fallback:
        if not fallback.lasting:
            raise
        return replace(ready, why_no_graph=fallback.reason)
    return replace(ready, run=run, joined=joined, why_no_graph=None)


def _count(problems: Counter[Problem], operation: str) -> int:
    return sum(calls for problem, calls in problems.items() if problem.operation == operation)
