"""When a replayed step waits for the device, and when it sets the device to work early."""

from typing import Any

import mlx.core as mx

from autotune.replay import pages
from autotune.replay.caches import Caches, on_gpu

# A second copy of the cache may take this share of the memory that the weights do.
_COPIED_SHARE = 0.04
# Each part costs the host about as much as one more layer.
_PARTS, _LEAST_LAYERS = 6, 4


def after_commit(caches: Caches, tokens: int, weight_bytes: int) -> None:
    # While the step before still reads the buffers, MLX would write a page to copies of them.
    if sum(group.flushed_bytes for group in caches.groups) > _COPIED_SHARE * weight_bytes:
        mx.synchronize()
    # On CUDA nothing runs until 100 launches have been issued. Steps of one token overlap, but a
    # generator waits for each step that checks a draft.
    if tokens > 1 and _launches_graphs():
        layers = max((group.caches for group in caches.groups), key=len, default=[])
        each = max(len(layers) // _PARTS, _LEAST_LAYERS)
        for cache in layers[each - 1 : -each : each]:
            mx.async_eval(_latest(cache))


def _launches_graphs() -> bool:
    return on_gpu() and mx.cuda.is_available()


def _latest(cache: Any) -> Any:
    page = vars(cache).get(pages.NAME)
    return page.rows if page else cache.keys
