"""What a replayed step asks of dispatch: its fused products, and attention over whole buffers."""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from autotune import backends
from autotune import compiler as fusion
from autotune.compiler import graph
from autotune.dispatch import dispatcher
from autotune.families import registry
from autotune.lm import model_hook, tracing
from autotune.lm.caches import Caches
from autotune.lm.watch import Watch
from autotune.ops.append.problem import Append
from autotune.ops.problem import Problem
from autotune.patching import hooks, recording

Memos = dict[object, dict[str, Any]]


def problems(
    model: Any, tokens: mx.array, cache: Sequence[Any], memos: Memos | None = None
) -> Counter[Problem]:
    """The calls of each problem in one step, or none if the model does not replay.

    Nothing is evaluated, and the cache is left as it is. `memos` spares later calls for the
    same model the analysis of a step of the same size.
    """
    memos = {} if memos is None else memos
    token = model_hook.inside.set(True)
    try:
        watch = Watch(model, [])
        if registry.serving(
            (dispatcher.current_table().backend or backends.current()).name, Append.operation
        ):
            found = _asked(model, watch, tokens, cache, memos, paged=True)
            if any(problem.operation == Append.operation for problem in found):
                return found
        return _asked(model, watch, tokens, cache, memos, paged=False)
    finally:
        model_hook.inside.reset(token)


def _asked(
    model: Any, watch: Watch, tokens: mx.array, cache: Sequence[Any], memos: Memos, paged: bool
) -> Counter[Problem]:
    try:
        caches = Caches(cache, paged)
        moves = caches.moves(tokens.shape[1], caches.granule(watch.weight_bytes))
        inputs = caches.inputs(tokens, moves)
        step = tracing.Step(weakref.ref(model), type(model).__call__, watch, caches.layout)
        readings: Counter[Problem] = Counter()

        def metered(*arrays: mx.array) -> list[mx.array]:
            since = recording.meter()
            outputs = step(*arrays)
            if graph.reading.get():
                readings.update(recording.problems(since()))
            return outputs

        lowered = fusion.lowered(metered, inputs, memos.setdefault((tokens.shape, paged), {}))

        def unused(*arrays: mx.array) -> list[mx.array]:
            """With no outputs to reach, MLX has no graph to simplify."""
            lowered(*arrays)
            return []

        with hooks.counting():
            read = recording.meter()
            # On placeholders, so that a model that asks for a value raises and computes nothing.
            tracing.compiled(unused)(*inputs)
        # Fusion runs the step first just to read it.
        return recording.problems(read()) - readings
    except Exception:  # A refusal, or whatever a model's code raises at a stand-in.
        return Counter()
