"""Decode attention by stock MLX, by our kernel and by PyTorch, on one NVIDIA GPU in one run.

    python benchmarks/attention.py OUT.json [--keys 32000] [--rows 1 4 8]

Ours is the stored winner, or where there is none the fastest of the family's seeds. Times are per
link of a dependent chain over rotating slices of caches, by the GPU's clock. Each chain is one
CUDA graph. PyTorch runs in the fastest of four ways, and is spared the causal mask and the sinks.
"""

import argparse
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean, median

import mlx.core as mx
import torch
from peers import LINKS, ROUNDS, copy_bandwidth, replayed
from torch.nn.attention import SDPBackend, sdpa_kernel

from autotune import backends
from autotune.dispatch import dispatcher
from autotune.families.cuda.attention import ATTENTION
from autotune.measure import inputs, timing
from autotune.ops.attention import operands, stock, verification
from autotune.ops.attention.problem import Attention
from autotune.ops.formats import Quantization
from autotune.results import STOCK

# Query heads, KV heads, head size, and whether there are sinks.
MODELS = {
    "Llama-3-8B": (32, 8, 128, False),
    "Qwen3-30B-A3B": (32, 4, 128, False),
    "gpt-oss": (64, 8, 64, True),
    "Qwen3.5": (16, 2, 256, False),
}


def sampler(held, call):
    return timing.chain_timer(held, timing.Contender(STOCK, call, on_device=True, seconds=0.012))


def candidates(problem, backend):
    choice = dispatcher.current_table().choose(problem)
    if choice.tuned:
        return [choice.winner.config.params]
    return list(ATTENTION.first_guesses(problem.compiled, backend))


def fastest_of_ours(held):
    problem, timed = held.problem, []
    for params in candidates(problem, held.backend):
        plan = ATTENTION.plan(problem.compiled, params, held.backend)
        timed.append((sampler(held, partial(flat, problem, plan)), plan, params))
    best, plan, params = min(timed, key=lambda each: median(each[0]() for _ in range(3)))
    verification.verify(problem, held.operands, plan(held.operands))
    return best, params


def flat(problem, plan, *arrays):
    return plan(operands.unflatten(problem, arrays))


def fastest_of_torch(problem, copies):
    def normal(*shape):
        return torch.randn((1, *shape, problem.head_size), dtype=torch.bfloat16, device="cuda")

    caches = [normal(2, problem.kv_heads, problem.keys).unbind(1) for _ in range(copies)]
    q = normal(problem.heads, problem.rows)

    def step(queries, index):
        attend = torch.nn.functional.scaled_dot_product_attention
        output = attend(queries, *caches[index % copies], enable_gqa=True)
        # Its link writes one element: less than ours, which copies the queries.
        torch.sign(output[:, :1, :1, :1], out=queries[:, :1, :1, :1])

    found = []
    folded = q.view(1, problem.kv_heads, -1, problem.head_size)
    for way, queries in product(
        (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION), (q, folded)
    ):
        try:
            with sdpa_kernel(way):
                found.append(replayed(partial(step, queries), max(copies, LINKS // 3)))
        except RuntimeError as error:
            print(f"  {way.name} does not take {tuple(queries.shape)}: {error}"[:120])
    return min(found, key=lambda each: each())


def measure(problem, backend):
    held = inputs.build(problem, backend)
    ours, params = fastest_of_ours(held)
    samplers = {
        "stock": sampler(held, stock.program_call(problem, backend)),
        "ours": ours,
        "link": sampler(held, lambda queries, *others: [queries]),
    }
    if not problem.quantization:
        samplers["torch"] = fastest_of_torch(problem, len(held.pool))
    samples = timing.interleave(samplers, ROUNDS)
    return {name: round(median(taken), 1) for name, taken in samples.items()}, params


def main():
    # Left to itself MLX would cut a chain into several graphs, and the GPU would wait between them.
    os.environ.update(MLX_MAX_OPS_PER_BUFFER="10000", MLX_MAX_MB_PER_BUFFER="1000000")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--keys", type=int, default=32000)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 8])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    given, backend = parser.parse_args(), backends.current()
    problems = []
    for model, rows in product(given.models, given.rows):
        *sizes, sinks = MODELS[model]
        plain = Attention(*sizes, given.keys, rows, causal=True, sinks=sinks)
        problems += [(model, plain), (model, replace(plain, quantization=Quantization(8, 64)))]
    with ThreadPoolExecutor(16) as pool:
        for _, problem in problems:
            for params in candidates(problem, backend):
                pool.submit(ATTENTION.plan, problem.compiled, params, backend)
    bandwidth, results = copy_bandwidth(), []
    print(f"{backend.device.name}, copying at {bandwidth / 1e12:.2f} TB/s")
    for model, problem in problems:
        times, params = measure(problem, backend)
        share = problem.moved_bytes / (times["ours"] - times["link"]) * 1e6 / bandwidth
        print(f"{model}, {problem}: {times}, {share:.0%} of copying net of the link", flush=True)
        results.append({**problem.to_record(), "params": params, "us": times, "share": share})
        document = {"device": asdict(backend.device), "bandwidth": bandwidth, "results": results}
        given.out.write_text(json.dumps(document))
        mx.clear_cache()
    dense = [result for result in results if not result["bits"]]
    for rival in ("stock", "torch"):
        ratio = geometric_mean(result["us"][rival] / result["us"]["ours"] for result in dense)
        print(f"bfloat16, geometric mean over {rival}: {ratio:.2f}x")
    print(f"and of the share of copying: {geometric_mean(r['share'] for r in dense):.0%}")


if __name__ == "__main__":
    main()
