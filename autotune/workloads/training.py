"""The problems of `mlx_lm.lora` at its default settings."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from autotune.errors import AutotuneError
from autotune.ops.problem import Problem
from autotune.patching import recording
from autotune.workloads import models, tracing
from autotune.workloads.workload import Workload

# Batches of four sequences, of 32 to 2,048 tokens, and how common each is taken to be.
STEPS = {128: 1, 256: 2, 512: 4, 1024: 4, 2048: 4, 4096: 2, 8192: 1}
# A recurrent layer's graph grows with the sequence, and its products depend only on M.
_LONGEST_TRACED = 64


def trace(model: Any, ms: Sequence[int] | None) -> Workload:
    """The model's own products, forward and backward. The adapters' are too small to matter."""
    calls: Counter[Problem] = Counter()
    model.train()
    with tracing.watching(model):
        for m, times in (dict.fromkeys(ms, 1) if ms else STEPS).items():
            length = max(size for size in range(1, _LONGEST_TRACED + 1) if m % size == 0)
            read = recording.meter()
            try:
                model(mx.zeros((m // length, length), mx.int32))
            except Exception as error:  # An architecture's code may raise anything.
                cause = f"its training step cannot be traced ({models.describe(error)})"
                raise AutotuneError(f"{cause}; {models.RECORD_INSTEAD}") from None
            for problem, count in recording.problems(read()).items():
                both = filter(None, (problem, problem.backward))
                calls.update(dict.fromkeys(both, count * times))
    return dict(calls)
