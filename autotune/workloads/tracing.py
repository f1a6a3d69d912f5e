"""Finds a model's problems by building the graphs of its steps, which are never run."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_map

from autotune.dispatch import dispatcher
from autotune.errors import AutotuneError
from autotune.ops.matmul.problem import Matmul
from autotune.ops.problem import Problem
from autotune.patching import hooks, layouts, recording
from autotune.replay import problems as replayed
from autotune.replay import ways
from autotune.results import Way
from autotune.workloads import caches, from_headers, models, recurrent, steps
from autotune.workloads.steps import Step
from autotune.workloads.workload import Workload

# mlx-lm decodes up to this many rows together. Beyond is prefill, whose logits it never evaluates.
_LARGEST_BATCH = 32


class Trace(NamedTuple):
    """A model's problems.

    Attributes:
        calls: All of them, with their calls in the assumed mix of steps.
        notes: The reason for each kind of call that is never tuned.
        plain, replayed: The calls of one step, as the model's own code makes them and in a replay.
    """

    calls: Workload
    notes: list[str]
    plain: dict[Step, Counter[Problem]]
    replayed: dict[Step, Counter[Problem]]


def trace(model: Any, ms: Sequence[int] | None) -> Trace:
    """The problems at each M, or in typical use. This spoils the model's weights."""
    found = Trace(Counter(), [], {}, {})
    with watching(model):
        for step in steps.fresh(ms):
            calls, vocabulary = _calls(model, step, caches.empty(model))
            if not ms and step.m > _LARGEST_BATCH:
                calls -= Counter(p for p in calls if isinstance(p, Matmul) and p.n == vocabulary)
            found.plain[step] = calls
            found.calls.update({problem: count * step.times for problem, count in calls.items()})
        # Only from here do the reasons matter: a prompt's attention is always MLX's own.
        read = recording.meter()
        for step, cache in _after_a_prompt(model, ms):
            found.plain[step], _ = _calls(model, step, cache)
            # That step has brought a sliding window's buffer to the size that it will keep.
            found.replayed[step] = replayed.problems(model, _tokens(step), cache)
            for problem, count in (found.plain[step] | found.replayed[step]).items():
                for each in _on_the_way(problem, step):
                    found.calls.setdefault(each, count * step.times)
        found.notes.extend(sorted(reason for reason in read() if isinstance(reason, str)))
    if not found.calls:
        raise AutotuneError(f"the model's step has no product to tune; {models.RECORD_INSTEAD}")
    return found._replace(calls=_one_for_each_entry(found.calls))


@contextmanager
def watching(model: Any) -> Iterator[None]:
    """Within this, the model's own code runs on hollow weights, and its calls are counted."""
    model.update(tree_map(_hollow, model.parameters()))
    tracing = dispatcher.paused("a model is being traced")
    with tracing, hooks.counting(), ways.forced(model, Way.TUNED):
        yield


def _after_a_prompt(model: Any, ms: Sequence[int] | None) -> Iterator[tuple[Step, caches.Cache]]:
    begun = caches.empty(model)
    _calls(model, Step(1, 4, 0, 1), begun)
    longer: dict[int, caches.Cache] = {}
    for step in steps.generating(ms, models.longest_context(model)):
        if step.cached not in longer:
            longer[step.cached] = caches.lengthened(begun, step.cached)
        if step.batch == 1 or caches.can_batch(begun):
            yield step, caches.batched(longer[step.cached], step.batch)


def _on_the_way(problem: Problem, step: Step) -> list[Problem]:
    """A problem whose size is the context's has passed through the shorter contexts too."""
    grows = problem.size >= step.cached > steps.MIDDLING[0]
    return [problem, *(problem.at(size) for size in steps.MIDDLING if grows and size < step.cached)]


def _tokens(step: Step) -> mx.array:
    return mx.zeros((step.batch, step.tokens), mx.int32)


def _calls(model: Any, step: Step, cache: caches.Cache) -> tuple[Counter[Problem], int]:
    """The calls of one step, which moves the cache on, and the size of the vocabulary."""
    read = recording.meter()
    try:
        with recurrent.traced_once(model) as skipped:
            logits = model(_tokens(step), cache=cache)
    except Exception as error:  # An architecture's code may raise anything.
        cause = f"its step cannot be traced at M={step.m} ({models.describe(error)})"
        raise AutotuneError(f"{cause}; {models.RECORD_INSTEAD}") from None
    return recording.problems(read()) + skipped, logits.shape[-1]


def _one_for_each_entry(calls: Workload) -> Workload:
    """Steps that differ in a few keys share an entry, which is tuned at the greatest of them."""
    shared: dict[str, list[Problem]] = {}
    for problem in calls:
        shared.setdefault(problem.key, []).append(problem)
    return {
        max(alike, key=lambda p: p.size): sum(calls[p] for p in alike) for alike in shared.values()
    }


def _hollow(weight: mx.array) -> mx.array:
    hollow = from_headers.hollow(weight.shape, weight.dtype)
    layouts.notes(hollow).transposed = from_headers.is_transposed(weight)
    return hollow
