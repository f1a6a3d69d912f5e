"""Tokens a second of a Llama's int4 decode step in PyTorch, replayed as one CUDA graph.

    python benchmarks/torch_step.py benchmarks/llama-3-8b

It is the peer of `bench --model`'s decode job, and has the easier task: its q, k and v are one
weight, as are gate and up, and its cache never grows. PyTorch is needed for this script alone.
"""

import json
import sys
from pathlib import Path
from statistics import median

import torch
from peers import ROUNDS, replayed, torch_product
from torch.nn import functional

from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Matmul

KEYS, STEPS = 128, 4


def normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def linear(n, k):
    return torch_product(Matmul(1, n, k, quantization=Quantization(4, 64)))


def block(config):
    width, inner = config["hidden_size"], config["intermediate_size"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    size = width // heads
    qkv, out = linear((heads + 2 * kv_heads) * size, width), linear(width, width)
    expand, down = linear(2 * inner, width), linear(width, inner)
    first, second, cache = normal(width), normal(width), normal(2, 1, kv_heads, KEYS, size)
    cosines, sines = normal(size), normal(size)

    def run(x):
        projected = qkv(functional.rms_norm(x, (width,), first)).view(-1, size)
        turning = projected[: heads + kv_heads]
        turned = torch.addcmul(turning * cosines, turning.roll(size // 2, -1), sines)
        cache[0, 0, :, -1], cache[1, 0, :, -1] = turned[heads:], projected[heads + kv_heads :]
        queries = turned[:heads].view(1, heads, 1, size)
        attended = functional.scaled_dot_product_attention(queries, *cache, enable_gqa=True)
        x = x + out(attended.reshape(1, width))
        gate, up = expand(functional.rms_norm(x, (width,), second)).chunk(2, -1)
        return x + down(functional.silu(gate) * up)

    return run


def main(folder):
    config = json.loads(Path(folder, "config.json").read_text())
    width, vocabulary = config["hidden_size"], config["vocab_size"]
    blocks = [block(config) for _ in range(config["num_hidden_layers"])]
    table, norm, head = normal(vocabulary, width), normal(width), linear(vocabulary, width)
    token = torch.zeros(1, dtype=torch.long, device="cuda")

    def step(_):
        x = table[token]
        for run in blocks:
            x = run(x)
        token.copy_(head(functional.rms_norm(x, (width,), norm)).argmax(-1))

    sample = replayed(step, STEPS)
    micros = median(sample() for _ in range(ROUNDS))
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}: {1e6 / micros:.0f} tokens/s"
    )


if __name__ == "__main__":
    main(sys.argv[1])
