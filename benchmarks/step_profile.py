"""Where a decode step's time goes on an NVIDIA GPU: stock, with tuned calls, and replayed.

    mlx-autotune tune --model benchmarks/llama-3-8b --bits 4 --m 1,4
    python benchmarks/step_profile.py benchmarks/llama-3-8b 1 4

The host's phases are timed first, with no profiler. The kernels are then read from CUPTI through
PyTorch's profiler, which is needed for this script alone.
"""

import sys
import time
from collections import Counter
from statistics import median

import mlx.core as mx
from torch import profiler

from autotune.bench import loading, sampling
from autotune.ops.formats import Quantization
from autotune.results import Strategy

WARM, TIMED, PROFILED = 12, 21, 4
KINDS = {
    "attention": ("sdpa", "cudnn", "rope", "attention", "append"),
    "norms": ("norm",),
    "products": ("autotune", "qmv", "qmm"),
}


def phases(model, cache, tokens):
    """Milliseconds to build the graph, to issue it, and then to wait for the GPU."""
    began = time.perf_counter()
    logits = model(tokens, cache=cache)
    built = time.perf_counter()
    mx.async_eval(logits)
    issued = time.perf_counter()
    mx.eval(logits)
    ended = time.perf_counter()
    for layer in cache:
        layer.trim(tokens.size)
    return 1e3 * (built - began), 1e3 * (issued - built), 1e3 * (ended - issued)


def trace(step):
    with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(PROFILED):
            step()
    return profile.events()


def kernel_times(events):
    """Launches, and milliseconds by kind. Time in which kernels overlap goes to the earlier."""
    kernels = [event for event in events if event.device_type.name == "CUDA"]
    times, busy_until = Counter(), 0.0
    for kernel in sorted(kernels, key=lambda event: event.time_range.start):
        kind = next((k for k, words in KINDS.items() if any(w in kernel.name for w in words)), None)
        start, end = max(kernel.time_range.start, busy_until), kernel.time_range.end
        times[kind or "other"] += max(0.0, end - start) / 1e3 / PROFILED
        busy_until = max(busy_until, end)
    return len(kernels) // PROFILED, times


def main(name, *ms):
    loaded = loading.load(loading.ModelSpec(name, packing=Quantization()))
    model, cache = loaded.model, loading.filled_cache(loaded)
    cases = [(int(m), way) for m in ms for way in Strategy]

    def warm_step(m):
        tokens = mx.arange(m)[None]
        for _ in range(WARM):
            phases(model, cache, tokens)
        return lambda: phases(model, cache, tokens)

    host = {}
    for case in cases:
        with sampling.running(model, case[1]):
            step = warm_step(case[0])
            taken = [step() for _ in range(TIMED)]
        host[case] = [median(phase) for phase in zip(*taken, strict=True)]
    kinds = [*KINDS, "other"]
    print("M, way, build, issue, wait, launches", *kinds, sep=", ")
    for case in cases:
        with sampling.running(model, case[1]):
            launches, times = kernel_times(trace(warm_step(case[0])))
        columns = [f"{ms:.2f}" for ms in (*host[case], *(times[kind] for kind in kinds))]
        print(*case, *columns[:3], launches, *columns[3:], sep=", ")


if __name__ == "__main__":
    main(*sys.argv[1:])
