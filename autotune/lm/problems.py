"""Lists the problems that a replayed step poses: its fusions, and attention over whole buffers."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import mlx.core as mx

from autotune.compiler import gc_pause
from autotune.compiler.passes import fusing, layouts
from autotune.compiler.passes.fusing import Fused
from autotune.errors import Fallback
from autotune.lm import program
from autotune.lm.caches import Caches
from autotune.lm.guards import Reads
from autotune.lm.shadow import Shadow
from autotune.lm.step import Call, capture_either_way
from autotune.ops.problem import Problem


def problems(model: Any, tokens: mx.array, cache: Sequence[Any]) -> Counter[Problem]:
    """Give the calls of each problem in one step, or none if the model does not replay."""
    found = listed(model, Call(type(model).__call__, (tokens,), {}, cache, tokens.shape))
    return found.tuned + found.missed if found else Counter()


def listed(model: Any, call: Call) -> Fused | None:
    """Fuse a step without running it. No weight is evaluated, and the cache is left as it is."""
    try:
        caches = Caches(call.cache)
        try:
            return gc_pause.during(partial(_fused, model, call, caches))
        finally:
            caches.loan.give_back()
    except Fallback:
        return None


def _fused(model: Any, call: Call, caches: Caches) -> Fused:
    shadow = Shadow(model)
    growth = caches.growth(shadow.bytes)
    like = caches.placeholders([m.capacity for m in caches.moves(call.size[1], growth)])
    step, _ = capture_either_way(call, shadow, Reads(), caches.layout, like)
    graph = layouts.mark(step.graph, [*call.arrays(), *like, *(s.array for s in step.slots)])
    paged = program.with_pages(graph, caches.layout)
    return fusing.fuse(paged or graph, program.rules_for(paged is not None))
