"""One whole reply, stock and patched: its rate, what its captures took, and its peak memory.

    mlx-autotune tune --model benchmarks/llama-3-8b --bits 4
    python benchmarks/reply.py benchmarks/llama-3-8b 2000

Nothing is warmed up, so each rate includes what a program's first reply pays. A capture's time is
that of the whole step that made it, with its check. Later ones only resize the first.
"""

import sys
import time
from contextlib import closing
from itertools import islice

import mlx.core as mx

import autotune
from autotune.bench import generators, loading, sampling
from autotune.bench.jobs import Job
from autotune.lm import replayer
from autotune.ops.formats import Quantization
from autotune.results import Strategy


def reply(loaded, way, tokens):
    """Give its seconds, those of each step that made a graph, and its peak memory."""
    cache, captures, step = loading.filled_cache(loaded), [], replayer.Replayer.step

    def timed(self, *arguments):
        began, known = time.perf_counter(), len(self.programs)
        found = step(self, *arguments)
        if len(self.programs) > known:
            captures.append(time.perf_counter() - began)
        return found

    mx.reset_peak_memory()
    replayer.Replayer.step, began = timed, time.perf_counter()
    try:
        with (
            sampling.running(loaded.model, way),
            closing(generators.start(loaded, Job("decode"), cache)) as steps,
        ):
            list(islice(steps, tokens))
            generators.finish()
    finally:
        replayer.Replayer.step = step
    return time.perf_counter() - began, captures, mx.get_peak_memory()


def main(name, tokens="2000"):
    # As under `run`, the model is loaded with MLX patched.
    autotune.patch()
    loaded, count = loading.load(loading.ModelSpec(name, packing=Quantization())), int(tokens)
    autotune.unpatch()
    with sampling.measuring(loaded):
        for way in (Strategy.STOCK, None):
            seconds, captures, peak = reply(loaded, way, count)
            cost = "captures: " + ", ".join(
                f"{1e3 * t:.0f} ms ({t / seconds:.1%})" for t in captures
            )
            rate = f"{count / seconds:.0f} tokens/s"
            print(f"{sampling.TITLES[way]}: {rate}, {cost}, peak {peak / 1e9:.3f} GB", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
