"""Races MLX's limits on a command buffer for one model, as `tune --model` does, and stores nothing.

    python benchmarks/buffer_limits.py benchmarks/llama-3-8b 4

The second argument is the bits of its weights. The model runs as `patch()` would run it, so with an
empty database this measures stock MLX, and after `tune --model` the tuned model.
"""

import math
import sys
import time

from autotune import backends
from autotune.bench import buffer_limits
from autotune.bench.loading import ModelSpec
from autotune.bench.plan import ModelPlan
from autotune.dispatch import table
from autotune.ops.formats import Quantization


def main(name, bits=None):
    plan = ModelPlan.of(ModelSpec(name, packing=bits and Quantization(int(bits))), [1, 4])
    began = time.monotonic()
    result = buffer_limits.race(backends.current(), plan, table.local_file(), math.inf)
    for limits, gain in result.gains.items():
        print(f"{dict(limits)}: decodes {gain.middle:.3f}x ({gain.low:.3f} to {gain.high:.3f})")
    print(
        f"{result.remark or 'MLX keeps its own limits'}; raced in {time.monotonic() - began:.0f} s"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
