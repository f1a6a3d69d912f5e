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

import mlx.core as mx

from autotune.bench import loading, sampling
from autotune.lm import model_hook
from autotune.ops.formats import Quantization
from autotune.results import Strategy
from autotune.workloads import models

PROMPT, WARM = [1, 2, 3, 4], 12


def through_mlx_vlm(model):
    from mlx_vlm.generate import generate_step

    return generate_step(mx.array([PROMPT]), model.whole(), None, None, max_tokens=2**31)


def through_mlx_lm(model):
    from mlx_lm.generate import generate_step

    return generate_step(mx.array(PROMPT), model, max_tokens=-1)


def rate(steps, count):
    with closing(steps):
        list(islice(steps, WARM))
        began = time.perf_counter()
        for _ in islice(steps, count):
            pass
        return count / (time.perf_counter() - began)


def compare(title, generate, options):
    sighted = generate is through_mlx_vlm
    model, real = models.build(options.model, None, Quantization(), sighted=sighted)
    loading.on_device(model, real)
    for strategy in (Strategy.STOCK, Strategy.REPLAY if options.fuse else None):
        with sampling.running(model, strategy):
            found = rate(generate(model), options.tokens)
            how = (
                ""
                if strategy is Strategy.STOCK
                else model_hook.why_not_replayed(model) or "replayed"
            )
        print(f"{title}, {sampling.TITLES[strategy]}: {found:.1f} tokens/s  {how}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--fuse", action="store_true", help="replay, whatever the verdict")
    options = parser.parse_args()
    for title, generate in (("mlx-vlm", through_mlx_vlm), ("mlx-lm", through_mlx_lm)):
        compare(title, generate, options)
        gc.collect()
        mx.clear_cache()


if __name__ == "__main__":
    main()
