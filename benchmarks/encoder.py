"""Times Whisper's audio encoder under `mx.compile` and under `autotune.compile`.

    python benchmarks/encoder.py --bits 4

The shapes are large-v3's and the weights are random. It records the encoder's problems, tunes those
that the database lacks, and then the sides take turns. It fails if their results differ by more
than rounding explains.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import mlx.core as mx
import mlx.nn as nn

import autotune
from autotune import backends

HEAD = 64
# Relative, in norm. Half-precision rounding adds up over every layer.
WIDEST_GAP = 0.05


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = [nn.LayerNorm(width), nn.LayerNorm(width)]
        self.projections = [nn.Linear(width, width, bias) for bias in (True, False, True)]
        self.out = nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def __call__(self, x):
        normed = self.norms[0](x)
        q, k, v = (mx.unflatten(p(normed), -1, (-1, HEAD)).swapaxes(1, 2) for p in self.projections)
        heads = mx.fast.scaled_dot_product_attention(q, k, v, scale=HEAD**-0.5)
        x = x + self.out(heads.swapaxes(1, 2).flatten(2))
        return x + self.down(nn.gelu(self.up(self.norms[1](x))))


def milliseconds(function, x):
    began = time.perf_counter()
    mx.eval(function(x))
    return 1e3 * (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, help="quantize it, in groups of 64")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--width", type=int, default=1280)
    parser.add_argument("--frames", type=int, default=1500, help="1,500 are 30 s of sound")
    parser.add_argument("--budget", type=float, default=45, help="seconds of tuning")
    options = parser.parse_args()
    blocks = [Block(options.width) for _ in range(options.layers)]
    encoder = nn.Sequential(*blocks, nn.LayerNorm(options.width))
    encoder.set_dtype(mx.bfloat16)
    if options.bits:
        nn.quantize(encoder, 64, options.bits)
    x = mx.random.normal((1, options.frames, options.width), mx.bfloat16)
    mx.eval(x, encoder.parameters())

    with tempfile.TemporaryDirectory() as folder:
        with autotune.record(calls := Path(folder, "calls.json")):
            autotune.compile(encoder)(x)
        autotune.tune(calls, budget=options.budget)

    sides = {"eager": encoder, "mx.compile": mx.compile(encoder), "ours": autotune.compile(encoder)}
    before = autotune.stats()["tuned"]
    _, stock, ours = (function(x).astype(mx.float32) for function in sides.values())
    apart = (mx.linalg.norm(ours - stock) / mx.linalg.norm(stock)).item()
    print(backends.current().device)
    print(f"{autotune.stats()['tuned'] - before} tuned launches; results {apart:.1e} apart")
    rounds = [[milliseconds(function, x) for function in sides.values()] for _ in range(12)]
    times = dict(zip(sides, map(median, zip(*rounds[1:], strict=True)), strict=True))
    for name, taken in times.items():
        print(f"{name}: {taken:.2f} ms, {times['mx.compile'] / taken:.2f}x")
    if not apart <= WIDEST_GAP:
        sys.exit("the result differs from stock's")


if __name__ == "__main__":
    main()
