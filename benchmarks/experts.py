"""Expert products of real models on one NVIDIA GPU: stock MLX, our kernels and PyTorch.

    python benchmarks/experts.py [--tokens 1 4 16 512 2048] [--guesses 6] [--every] [--fast-stock]

It needs no database. Each family's first guesses are checked against float64 and timed, and the
best is then raced against stock and against PyTorch's grouped product of dense bfloat16 weights.
Times are microseconds by the GPU's clock, in a dependent chain whose link is taken off, over
uniform and skewed routings in turn. PyTorch is needed for this script alone.
"""

import argparse
from itertools import islice
from statistics import median

import mlx.core as mx
import numpy as np
import torch
from peers import replayed

from autotune import backends
from autotune.dispatch import transforms
from autotune.families import legality, registry
from autotune.measure import harness, inputs, timing
from autotune.measure.compile_pools import Compilers
from autotune.ops import accuracy
from autotune.ops.ceilings import Ceilings
from autotune.ops.experts import expression, routing, verification
from autotune.ops.experts.problem import ExpertProduct
from autotune.ops.formats import Quantization
from autotune.results import STOCK, Config

Q4, MXFP4 = Quantization(4, 64), Quantization.of(None, None, "mxfp4")
# Experts, top-k, N, K and format: Qwen3-30B-A3B's two, gpt-oss-20b's and Mixtral's.
SHAPES = [
    (128, 8, 768, 2048, Q4),
    (128, 8, 2048, 768, Q4),
    (32, 4, 2880, 2880, MXFP4),
    (8, 2, 14336, 4096, Q4),
]
H100 = Ceilings(bandwidth=3e12, flops=7e14, launch_us=0)
# mlx-lm sorts from this many choices on.
LEAST_SORTED = 64
ROUNDS, LINKS = 3, 16


def problems(tokens):
    for experts, top_k, n, k, packing in SHAPES:
        for m in (count * top_k for count in tokens):
            yield ExpertProduct(m, n, k, experts, quantization=packing, sorted=m >= LEAST_SORTED)


def guesses(problem, backend, count):
    top = problem.compiled
    for family in registry.serving("cuda", problem.operation).values():
        if not legality.why_unsupported(family, top, backend):
            points = family.first_guesses(top, backend)
            legal = (p for p in points if not legality.why_illegal(family, top, p, backend))
            yield from (Config.of(family.name, point) for point in islice(legal, count))


def sampler(staged, config, call):
    return timing.chain_timer(staged, timing.Contender(config, call, on_device=True))


def our_samplers(staged, configs):
    problem, backend, operands = staged.problem, staged.backend, staged.operands
    rows, columns = accuracy.spread(problem.m, 24, 0), accuracy.spread(problem.n, 24, 0)
    wanted = verification.reference(problem, operands, rows, columns)
    for config in configs:
        plan = registry.resolve(config, "cuda").plan(problem.compiled, config.params, backend)
        found = verification.sample(plan(operands)[0], rows, columns)
        accuracy.check_values(found, wanted, accuracy.LIMITS[problem.dtype])
        yield config, sampler(staged, config, transforms.compiled(problem, plan, backend.target))


def torch_sampler(problem):
    """Its rows are sorted and its offsets made beforehand, and its time includes no link."""
    options = {"dtype": torch.bfloat16, "device": "cuda"}
    w = torch.randn((problem.experts, problem.n, problem.k), **options).transpose(-1, -2)
    x = torch.randn((problem.m, problem.k), **options)
    drawn = (routing.draw(problem.m, problem.experts, seed) for seed in range(LINKS))
    ends = [np.bincount(chosen, minlength=problem.experts).cumsum() for chosen in drawn]
    offsets = torch.tensor(np.array(ends), dtype=torch.int32, device="cuda")
    return replayed(lambda index: torch._grouped_mm(x, w, offsets[index]), LINKS)


def race(problem, configs, backend, options):
    staged = inputs.build(problem, backend)
    link = sampler(staged, STOCK, lambda x, *others: [x])
    link_us = median(link() for _ in range(ROUNDS))
    ours = dict(our_samplers(staged, configs))
    times = {c: median(taken) - link_us for c, taken in timing.interleave(ours, ROUNDS).items()}
    best = min(times, key=times.get)
    for config in sorted(times, key=times.get) if options.every else ():
        print(f"    {times[config]:9.1f}  {config}")
    racers = {"ours": ours[best], "torch": torch_sampler(problem)}
    if problem.quantization == Q4 or not options.fast_stock:
        racers["stock"] = sampler(staged, STOCK, expression.stock_call(problem))
    samples = timing.interleave(racers, ROUNDS)
    found = {name: median(taken) - link_us * (name != "torch") for name, taken in samples.items()}
    cells = ", ".join(f"{name} {us:.1f}" for name, us in found.items())
    rate = problem.flops / found["ours"] / 1e6
    print(f"{problem}: {cells}, floor {H100.floor_us(problem):.1f}, link {link_us:.1f}", end="; ")
    print(f"{rate:.0f} TFLOP/s by {best}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 16, 512, 2048])
    parser.add_argument("--guesses", type=int, default=6, help="guesses to try of each family")
    parser.add_argument("--every", action="store_true", help="print each seed's time")
    parser.add_argument(
        "--fast-stock", action="store_true", help="time stock for 4-bit affine weights only"
    )
    options, backend = parser.parse_args(), backends.current()
    configs = {p: list(guesses(p, backend, options.guesses)) for p in problems(options.tokens)}
    compilers = Compilers(harness.for_backend(backend))
    try:
        compilers.compile([(p, config) for p, some in configs.items() for config in some])
    finally:
        compilers.stop()
    print(backend.device.name, flush=True)
    for problem, some in configs.items():
        race(problem, some, backend, options)
        mx.clear_cache()


if __name__ == "__main__":
    main()
