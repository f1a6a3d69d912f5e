"""When a replayed step waits for the device, and when it sets the device to work early."""

from typing import Any

import mlx.core as mx

from autotune.compiler import cutting
from autotune.compiler.rebuilding import Section
from autotune.lm import pages, tracing
from autotune.lm.caches import Caches, on_gpu

# A second copy of the cache may take this share of the memory that the weights do.
_COPIED_SHARE = 0.04
# The device idles while the host builds the first section, and the host while the last one runs.
_SHARES = (2, 2, 3, 4, 5, 6, 6, 4)
# Each section costs the host about as much as one more layer.
_LEAST_LAYERS = 3


def starts_early(tokens: int) -> bool:
    """On CUDA nothing runs until the step is built and 100 launches have been issued.

    Steps of one token overlap, but a generator waits for each step that checks a draft.
    """
    return tokens > 1 and _launches_graphs()


def in_sections(whole: Section, caches: Caches) -> tracing.Arrays:
    """The step, of which the device runs each section while the host builds the next."""
    shares = _SHARES[-max(1, len(caches.leaves) // _LEAST_LAYERS) :]
    sections = [(each, tracing.compiled(each.build)) for each in cutting.cut(whole, shares)]

    def run(*arrays: mx.array) -> list[mx.array]:
        values, made = dict(zip(whole.inputs, arrays, strict=True)), list[mx.array]()
        for section, call in sections:
            if made:
                mx.async_eval(made)
            made = call(*map(values.__getitem__, section.inputs))
            values.update(zip(section.outputs, made, strict=True))
        return list(map(values.__getitem__, whole.outputs))

    return run


def wait_for_flush(caches: Caches, weight_bytes: int) -> None:
    """While the step before still reads the buffers, MLX would write a page to copies of them."""
    if sum(group.flushed_bytes for group in caches.groups) > _COPIED_SHARE * weight_bytes:
        mx.synchronize()


def after_commit(caches: Caches, early: bool, weight_bytes: int) -> None:
    """For a step that was built whole. Until now, MLX could not have written a cache in place."""
    wait_for_flush(caches, weight_bytes)
    if early:
        layers = max((group.caches for group in caches.groups), key=len, default=[])
        each = max(len(layers) // len(_SHARES), _LEAST_LAYERS)
        for cache in layers[each - 1 : -each : each]:
            mx.async_eval(_latest(cache))


def _launches_graphs() -> bool:
    return on_gpu() and mx.cuda.is_available()


def _latest(cache: Any) -> Any:
    page = vars(cache).get(pages.NAME)
    return page.rows if page else cache.keys
