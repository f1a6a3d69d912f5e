"""Stands in for a model that does not fit: the same model, with its first layers only."""

from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from autotune.errors import AutotuneError
from autotune.lm.verdicts import fingerprint
from autotune.ops.formats import Quantization
from autotune.workloads import models


def weight_bytes(module: Any) -> int:
    return sum(weight.nbytes for _, weight in tree_flatten(module.parameters()))


def shortened(model: Any, name: str, packing: Quantization | None, room: float) -> Any:
    """As many layers as `room` bytes hold, with random weights. It must have one of each kind."""
    spare, count = room - weight_bytes(model), len(model.layers)
    while spare < 0 and count > 1:
        count -= 1
        spare += weight_bytes(model.layers[count])
    if spare >= 0:
        weights = (weight for _, weight in tree_flatten(model.parameters()))
        floats = (weight for weight in weights if mx.issubdtype(weight.dtype, mx.floating))
        dtype = str(max(floats, key=lambda weight: weight.size).dtype)
        short, _ = models.build(name, dtype, packing, layers=count)
        if fingerprint(short) == fingerprint(model) and weight_bytes(short) <= room:
            return short
    raise AutotuneError(f"one layer of each kind does not fit in {room / 1e9:.1f} GB")
