"""Times `bench --model`'s prompt job where stock MLX takes too long for that command's rounds.

    mlx-autotune tune --model benchmarks/qwen3.5-27b --bits 4 --m 2048
    python benchmarks/prompt.py benchmarks/qwen3.5-27b 2048

Each side reads the prompt up to five times, or for six seconds, and its fastest reading counts.
With `--new-lengths`, each reading is a token shorter than the last, as real prompts seldom recur.
"""

import argparse
import time
from contextlib import closing
from itertools import count, repeat

import mlx.core as mx

from autotune.bench import generators, loading, sampling
from autotune.bench.jobs import Job
from autotune.ops.formats import Quantization
from autotune.results import Strategy

MOST_READINGS, SECONDS = 5, 6


def fastest(loaded, strategy, lengths):
    """Give its tokens a second, and the peak memory of the last reading."""
    times, rates = [], []
    with sampling.running(loaded.model, strategy):
        while len(times) < MOST_READINGS and sum(times) < SECONDS:
            job = Job("prompt", next(lengths))
            with closing(generators.start(loaded, job, [])) as readings:
                mx.reset_peak_memory()
                began = time.perf_counter()
                next(readings)
                generators.finish()
                times.append(time.perf_counter() - began)
            rates.append(job.m / times[-1])
    return max(rates), mx.get_peak_memory()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("tokens", type=int, nargs="+")
    parser.add_argument("--new-lengths", action="store_true")
    options = parser.parse_args()
    loaded = loading.load(loading.ModelSpec(options.model, packing=Quantization()))
    with sampling.measuring(loaded):
        for tokens in options.tokens:
            lengths = count(tokens, -1) if options.new_lengths else repeat(tokens)
            # Ours goes first, and so pays for loading the kernels that both sides use.
            for strategy in (None, Strategy.STOCK):
                rate, peak = fastest(loaded, strategy, lengths)
                found = f"{rate:,.0f} tokens/s, peak {peak / 1e9:.1f} GB"
                print(f"{tokens:,} tokens, {sampling.TITLES[strategy]}: {found}", flush=True)


if __name__ == "__main__":
    main()
