"""One compiled step of `mlx_lm.lora`, at its default settings: stock MLX beside `patch()`.

    mlx-autotune tune --model benchmarks/llama-3-8b --bits 4 --train --m 2048
    python benchmarks/lora_step.py benchmarks/llama-3-8b --bits 4

The layers, loss and optimizer are mlx-lm's own, and the two ways take turns. It fails if their
gradients differ by more than rounding explains.
"""

import argparse
import sys
import time
from functools import partial
from statistics import median

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
from mlx.utils import tree_flatten
from mlx_lm.tuner.trainer import default_loss
from mlx_lm.tuner.utils import linear_to_lora_layers

import autotune
from autotune import backends
from autotune.bench import loading
from autotune.dispatch import dispatcher
from autotune.ops.formats import Quantization
from autotune.patching import hooks

ADAPTERS = {"rank": 8, "dropout": 0.0, "scale": 20.0}
# Relative, in norm. Half-precision rounding adds up over every layer, forward and back.
WIDEST_GAP = 0.1


def adapt(model, layers):
    model.freeze()
    linear_to_lora_layers(model, layers, ADAPTERS)
    for layer in model.modules():
        if "lora_b" in layer:
            # It starts as zero, and the gradient of `lora_a` would be zero too.
            layer.lora_b = mx.random.normal(layer.lora_b.shape, scale=1e-3)
    model.train()
    mx.eval(model.parameters())


def compiled_step(model, batch):
    """A function that runs one step, and gives the loss and the gradients."""
    # The same work as any rate, and both ways see the same weights.
    optimizer, differentiated = optimizers.Adam(0.0), nn.value_and_grad(model, default_loss)
    optimizer.init(model.trainable_parameters())
    lengths = mx.array([[0, batch.shape[1]]] * len(batch))
    state = [model.state, optimizer.state, mx.random.state]

    @partial(mx.compile, inputs=state, outputs=state)
    def step(batch, lengths):
        (loss, _), gradients = differentiated(model, batch, lengths)
        optimizer.update(model, gradients)
        return loss, gradients

    def run():
        mx.eval(found := step(batch, lengths), state)
        return found

    return run


def gap(found, wanted):
    ours, stock = (
        mx.concatenate([array.reshape(-1) for _, array in tree_flatten(tree)])
        for tree in (found, wanted)
    )
    return (mx.linalg.norm(ours - stock) / mx.linalg.norm(stock)).item()


def milliseconds(run):
    began = time.perf_counter()
    run()
    return 1e3 * (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder with a config.json, and perhaps weights")
    parser.add_argument("--bits", type=int, help="quantize it, in groups of 64")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=512, help="of each sequence")
    parser.add_argument("--layers", type=int, default=16, help="how many get adapters")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    loaded = loading.load(
        loading.ModelSpec(options.model, packing=options.bits and Quantization(options.bits, 64))
    )
    adapt(loaded.model, options.layers)
    text = loaded.tokens(options.batch * (options.tokens + 1))
    batch = mx.array(text).reshape(options.batch, -1)
    ways = {name: compiled_step(loaded.model, batch) for name in ("stock", "patch()")}

    # A compiled function keeps the choices that it was traced with.
    stock_loss, stock_gradients = ways["stock"]()
    autotune.patch()
    with hooks.counting():
        read = dispatcher.meter()
        loss, gradients = ways["patch()"]()
        counts = read()
    print(backends.current().device)
    for problem, tally in counts.items():
        print(f"{tally.tuned:5} tuned, {tally.fallback:4} left to MLX: {problem}")
    apart = gap(gradients, stock_gradients)
    print(f"loss {loss.item():.4f}, stock's {stock_loss.item():.4f}; gradients {apart:.1e} apart")

    rounds = [[milliseconds(run) for run in ways.values()] for _ in range(1 + options.rounds)]
    stock, ours = map(median, zip(*rounds[1:], strict=True))
    print(f"stock {stock:.1f} ms, patch() {ours:.1f} ms, {stock / ours:.2f}x")
    if not apart <= WIDEST_GAP:
        sys.exit("the gradients differ from stock's")


if __name__ == "__main__":
    main()
