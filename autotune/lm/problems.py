"""Lists the problems that a replayed step runs: its fusions, and attention over whole buffers."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

import mlx.core as mx

from autotune.compiler import gc_pause
from autotune.compiler.capture import NEEDS_VALUES
from autotune.compiler.passes import fusing, layouts
from autotune.compiler.passes.fusing import Fused
from autotune.errors import Fallback
from autotune.lm import frontends, program
from autotune.lm.caches import Caches
from autotune.lm.reads import Reads
from autotune.lm.shadow import CHANGES_ITSELF, Shadow
from autotune.lm.standins import USES_CACHE
from autotune.lm.step import Call, capture_either_way
from autotune.ops.problem import Problem
from autotune.patching.patcher import patcher


class _Reached(BaseException):
    """Carries a backbone and its call out of the model's own code."""


def problems(model: Any, tokens: mx.array, cache: Sequence[Any]) -> Counter[Problem]:
    """Give the calls of each problem in one step, or none if the model does not replay."""
    call = Call(type(model).__call__, (tokens,), {}, cache, tokens.shape)
    with suppress(Fallback):
        try:
            found = listed(model, call)
        except Fallback as fallback:
            if not leaves_to_backbone(fallback):
                raise
            found = listed(*_backbones_call(model, call))
        return found.tuned + found.missed
    return Counter()


def leaves_to_backbone(fallback: Fallback) -> bool:
    """Say whether the model may have failed only for working out its positions on the host."""
    causes = NEEDS_VALUES, CHANGES_ITSELF, USES_CACHE
    return fallback.lasting and fallback.reason.startswith(causes)


def _backbones_call(model: Any, call: Call) -> tuple[Any, ...]:
    """Run the model's own code, on a copy of its cache, as far as the call of its backbone."""

    def stopping(own: Any) -> Any:
        def hook(backbone: Any, *arguments: Any, cache: Any = None, **keywords: Any) -> None:
            raise _Reached(backbone, Call(own, arguments, keywords, cache or (), call.size))

        return hook

    kinds = filter(frontends.is_backbone, map(type, model.modules()))
    work = partial(call._replace(cache=deepcopy(call.cache)).run, model)
    try:
        patcher.call(work, backbones={(kind, "__call__"): stopping for kind in kinds})
    except _Reached as reached:
        return reached.args
    raise Fallback("it calls no backbone")


def listed(model: Any, call: Call) -> Fused:
    """Fuse a step without running it. No weight is evaluated, and the cache is left as it is.

    Raises:
        Fallback: If the step cannot be captured.
    """
    caches = Caches(call.cache)
    try:
        return gc_pause.during(partial(_fused, model, call, caches))
    finally:
        caches.loan.give_back()


def _fused(model: Any, call: Call, caches: Caches) -> Fused:
    shadow = Shadow(model)
    growth = caches.growth(shadow.bytes)
    like = caches.placeholders([m.capacity for m in caches.moves(call.size[1], growth)])
    step, _ = capture_either_way(call, shadow, Reads(), caches.layout, like)
    graph = layouts.mark(step.graph, [*call.arrays(), *like, *(s.array for s in step.slots)])
    paged = program.with_pages(graph, caches.layout)
    return fusing.fuse(paged or graph, program.rules_for(paged is not None))
