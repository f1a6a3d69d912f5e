"""Stock MLX, our winners, the dequantize rewrite and PyTorch, on one NVIDIA GPU in one run.

    python benchmarks/peers.py OUT.json

It times every plain problem in the database. All times are per link of a dependent chain over
rotating weights, by the GPU's clock, since PyTorch's graph replay has no host cost to compare.
Stock and tuned are timed by the host's clock too. PyTorch is needed for this script alone.
"""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from statistics import median

import mlx.core as mx
import torch

from autotune import backends
from autotune.dispatch import dispatcher, transforms
from autotune.families import registry
from autotune.measure import inputs, timing
from autotune.ops.formats import Quantization
from autotune.ops.matmul import expression
from autotune.results import STOCK, Config

ROUNDS, SECONDS, LINKS = 5, 0.012, 48
PLAIN = ("matmul", "quantized_matmul")


def replayed(step, count):
    """A sampler of `step(index)`, `count` times in one CUDA graph."""
    step(0)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for index in range(count):
            step(index)
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def sample():
        began.record()
        graph.replay()
        ended.record()
        ended.synchronize()
        return began.elapsed_time(ended) * 1e3 / count

    # The graph reads tensors that only the step keeps alive.
    sample.step = step
    sample()
    return sample


def copy_bandwidth():
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    sample = replayed(lambda _: torch.neg(source, out=target), 8)
    return 2 * source.nbytes / median(sample() for _ in range(ROUNDS)) * 1e6


def torch_product(problem):
    """PyTorch's fastest product of this kind, with one weight of its own, or None."""
    n, k, dtype = problem.n, problem.k, getattr(torch, problem.dtype)
    if problem.quantization is None:
        shape = (n, k) if problem.layout == "nt" else (k, n)
        w = torch.randn(shape, dtype=dtype, device="cuda")
        return lambda x: x @ (w.T if problem.layout == "nt" else w)
    if problem.quantization != Quantization(4, 64) or dtype != torch.bfloat16 or problem.m > 16:
        return None
    codes = torch.randint(0, 256, (n, k // 2), dtype=torch.uint8, device="cuda")
    packed = torch._convert_weight_to_int4pack(codes, 8)
    scales = torch.randn((k // 64, n, 2), dtype=dtype, device="cuda")
    return lambda x: torch._weight_int4pack_mm(x, packed, 64, scales)


def torch_sampler(problem, copies):
    products = [torch_product(problem) for _ in range(copies)]
    if products[0] is None:
        return None
    x = torch.randn((problem.m, problem.k), dtype=getattr(torch, problem.dtype), device="cuda")
    # Its link writes one element: less than ours, which copies x.
    corner = x[:1, :1]

    def step(index):
        torch.sign(products[index % copies](x)[:1, :1], out=corner)

    return replayed(step, max(copies, LINKS if problem.weight_bytes < 2**27 else 4))


def samplers(drawn, config):
    problem, backend = drawn.problem, drawn.backend

    def sampler(config, call=None, on_device=True):
        if call is None and config != STOCK:
            family = registry.resolve(config, backend.name)
            plan = family.plan(problem.compiled, config.params, backend)
            call = transforms.compiled(problem, plan, backend.target)
        call = call or expression.stock_call(problem)
        contender = timing.Contender(config, call, on_device=on_device, seconds=SECONDS)
        return timing.chain_timer(drawn, contender)

    found = {
        "stock": sampler(STOCK),
        "tuned": sampler(config),
        "link": sampler(STOCK, lambda x, *weights: [x]),
        "host_stock": sampler(STOCK, on_device=False),
        "host_tuned": sampler(config, on_device=False),
        "torch": torch_sampler(problem, len(drawn.pool)),
    }
    if problem.quantization and problem.m > 16:
        found["dequantize"] = sampler(Config.of("dequantize", {"upcast": 0}))
    return {name: each for name, each in found.items() if each}


def main(path):
    backend, table = backends.current(), dispatcher.current_table()
    results = {"device": asdict(backend.device), "bandwidth": copy_bandwidth(), "results": []}
    products = [entry.problem for entry in table.entries.values() if entry.problem.op in PLAIN]
    for problem in sorted(products, key=lambda p: (p.kind, p.n, p.k, p.m)):
        config = table.entries[problem.key].config if table.choose(problem).tuned else STOCK
        samples = timing.interleave(samplers(inputs.build(problem, backend), config), ROUNDS)
        times = {name: round(median(taken), 2) for name, taken in samples.items()}
        entry = {**problem.to_record(), "kernel": config.family, "us": times}
        results["results"].append({**entry, "bytes": problem.moved_bytes})
        print(problem, config.family, times)
        Path(path).write_text(json.dumps(results))
        mx.clear_cache()


if __name__ == "__main__":
    main(sys.argv[1])
