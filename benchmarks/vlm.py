"""Times decoding through mlx-vlm's own generator and through mlx-lm's, stock and patched.

    mlx-autotune tune --model benchmarks/qwen3.5-27b --bits 4 --m 1
    python benchmarks/vlm.py benchmarks/qwen3.5-27b

The weights are random and 4-bit, and the prompt is a few tokens of text, so no tokenizer is needed.
Each rate leaves out a reply's first tokens, which pay for its capture.
"""

import argparse
import gc
import time
from contextlib import closing
from itertools import islice
from statistics import median

import mlx.core as mx

from autotune.bench import loading, sampling
from autotune.dispatch.background import COMPILING
from autotune.lm import model_hook
from autotune.ops.formats import Quantization
from autotune.results import Strategy
from autotune.workloads import models

PROMPT, WARM, SAMPLES = [1, 2, 3, 4], 12, 3


def through_mlx_vlm(model):
    from mlx_vlm.generate import generate_step

    return generate_step(mx.array([PROMPT]), model.whole(), None, None, max_tokens=2**31)


def through_mlx_lm(model):
    from mlx_lm.generate import generate_step

    return generate_step(mx.array(PROMPT), model, max_tokens=-1)


def rate(model, steps, count):
    """Give the median of a few samples of `count` tokens."""
    samples = []
    with closing(steps):
        list(islice(steps, WARM))
        while model_hook.why_not_replayed(model) == COMPILING:
            list(islice(steps, WARM))
        for _ in range(SAMPLES):
            began = time.perf_counter()
            list(islice(steps, count))
            samples.append(count / (time.perf_counter() - began))
    return median(samples)


def compare(title, generate, options):
    """Print the rates of stock MLX and of ours, and give ours."""
    sighted = generate is through_mlx_vlm
    # As `tune --model` draws them, so that its checks hold for these weights.
    mx.random.seed(0)
    model, real = models.build(options.model, None, Quantization(), sighted=sighted)
    loading.on_device(model, real)
    with sampling.running(model, Strategy.STOCK):
        stock = rate(model, generate(model), options.tokens // 4 + 1)
    with sampling.running(model, Strategy.REPLAY if options.fuse else None):
        ours = rate(model, generate(model), options.tokens)
        how = model_hook.why_not_replayed(model) or "replayed"
    print(f"{title}: {stock:.1f} tokens/s in stock MLX, and {ours:.1f} patched ({how})", flush=True)
    return ours


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=64, help="in each sample")
    parser.add_argument("--fuse", action="store_true", help="replay, whatever the verdict")
    options = parser.parse_args()
    rates = []
    for title, generate in (("mlx-vlm", through_mlx_vlm), ("mlx-lm", through_mlx_lm)):
        rates.append(compare(title, generate, options))
        gc.collect()
        mx.clear_cache()
    print(f"Patched, mlx-vlm runs at {rates[0] / rates[1]:.2f} of mlx-lm's rate.")


if __name__ == "__main__":
    main()
