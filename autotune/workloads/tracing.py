"""Finds a model's products by building the graph of its forward step, which is never run."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_map

from autotune.dispatch import dispatcher
from autotune.errors import AutotuneError
from autotune.ops.problem import Problem
from autotune.patching import hooks, layouts, recording, weight_routes
from autotune.workloads import from_headers, models, recurrent
from autotune.workloads.workload import Workload

# Forward steps at each M in some fifty replies, as assumed: decoding, checking drafts, batches,
# and prompts, of which the short ones are commoner, up to mlx-lm's longest chunk.
STEPS = {
    1: 8192,
    **dict.fromkeys(range(2, 7), 512),
    **dict.fromkeys(range(7, 9), 64),
    **dict.fromkeys(range(9, 17), 16),
    **{32: 32, 64: 32, 128: 8, 256: 4, 512: 2, 1024: 1, 2048: 1},
}
# mlx-lm decodes up to this many rows together. Beyond is prefill, whose logits it never evaluates.
_LARGEST_BATCH = 32


class Trace(NamedTuple):
    """A model's problems, and a line on each thing that tuning them will not cover."""

    calls: Workload
    notes: list[str]


def trace(model: Any, ms: Sequence[int] | None, fuse: bool) -> Trace:
    """The products at each M, or in typical use. This spoils the model's weights."""
    from mlx_lm.models.cache import make_prompt_cache

    model.update(tree_map(_hollow, model.parameters()))
    calls: Counter[Problem] = Counter()
    reasons: set[str] = set()
    tracing = dispatcher.paused("a model is being traced")
    with tracing, hooks.counting(), layouts.unevaluated():
        for m, steps in (dict.fromkeys(ms, 1) if ms else STEPS).items():
            read = recording.meter()
            try:
                with recurrent.traced_once(model) as skipped:
                    logits = model(mx.zeros((1, m), mx.int32), cache=make_prompt_cache(model))
            except Exception as error:  # An architecture's code may raise anything.
                cause = f"its step cannot be traced at M={m} ({models.describe(error)})"
                raise AutotuneError(f"{cause}; {models.RECORD_INSTEAD}") from None
            counts = read()
            found = recording.problems(counts) + skipped
            if not ms and m > _LARGEST_BATCH:
                found -= Counter({p: 1 for p in found if getattr(p, "n", 0) == logits.shape[-1]})
            calls.update({problem: count * steps for problem, count in found.items()})
            reasons |= {subject for subject in counts if isinstance(subject, str)}
    if not calls:
        raise AutotuneError(f"the model's step has no product to tune; {models.RECORD_INSTEAD}")
    notes = [f"left to MLX: {reason}" for reason in sorted(reasons)]
    return Trace(dict(calls), notes)


def _hollow(weight: mx.array) -> mx.array:
    hollow = from_headers.hollow(weight.shape, weight.dtype)
    weight_routes.notes(hollow).transposed = from_headers.is_transposed(weight)
    return hollow
