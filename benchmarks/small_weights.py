"""Times eager chains of `tuned_quantized_matmul` on small weights, by the host's clock.

`python -m benchmarks.small_weights [SECONDS [SIZE ...]]` tunes square 4-bit weights for a replayed
step, as `tune --model` does, into a temporary database. Each speed-up is over stock MLX.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from math import inf
from pathlib import Path
from statistics import median
from unittest.mock import patch

import mlx.core as mx

from autotune import stock, tuned_quantized_matmul
from autotune.dispatch import dispatcher, table
from autotune.measure import harness, timing
from autotune.measure.session import Session
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Matmul
from autotune.search import tuner
from autotune.search.effort import Effort
from autotune.store.database import open_store

WEIGHTS, CHAINS, ROUNDS = 16, 24, 15


def chain_us(product: Callable[..., mx.array], x: mx.array, weights: list[mx.array]) -> float:
    began = time.perf_counter()
    for _ in range(CHAINS):
        y = x
        for weight in weights:
            y = product(y, *weight)
        mx.async_eval(y)
    mx.eval(y)
    return (time.perf_counter() - began) / (CHAINS * len(weights)) * 1e6


def speedup(problem: Matmul) -> float:
    shape = (problem.n, problem.k)
    draw = partial(mx.random.normal, dtype=mx.bfloat16)
    weights = [mx.quantize(draw(shape, scale=problem.k**-0.5)) for _ in range(WEIGHTS)]
    mx.eval(x := draw((problem.m, problem.k)), weights)
    products = (stock.quantized_matmul, tuned_quantized_matmul)
    samplers = {product: partial(chain_us, product, x, weights) for product in products}
    theirs, ours = timing.interleave(samplers, 1 + ROUNDS).values()
    return median(a / b for a, b in zip(theirs[1:], ours[1:], strict=True))


def main() -> None:
    budget, *sizes = map(int, sys.argv[1:] or ["40"])
    sizes = sizes or [1024, 2048, 3584, 4096]
    problems = [Matmul(m, n, n, quantization=Quantization()) for n in sizes for m in (1, 4)]
    with tempfile.TemporaryDirectory() as folder:
        tuned, empty = Path(folder) / "tuned.db", Path(folder) / "empty.db"
        with Session(harness.for_backend()) as session, open_store(tuned) as store:
            list(tuner.tune(session, store, dict.fromkeys(problems, 1), Effort(budget), problems))
        print("| Problem | Stored us, stock / tuned | No winner | Winner forced | As dispatched |")
        print("|---|---|---|---|---|")
        for problem in problems:
            dispatcher.use(empty)
            missing = speedup(problem)
            with patch.object(table, "DISPATCH_US", -inf):
                dispatcher.use(tuned)
                forced = speedup(problem)
            dispatcher.use(empty)
            dispatcher.use(tuned)
            choice = dispatcher.current_table().choose(problem)
            entry, taken = choice.winner, "winner" if choice.eager else "stock"
            stored = f"{entry.stock_us:.1f} / {entry.tuned_us:.1f}" if entry else "not reached"
            cells = f"{missing:.2f}x | {forced:.2f}x | {speedup(problem):.2f}x, {taken}"
            print(f"| {problem.shape} | {stored} | {cells} |")


if __name__ == "__main__":
    main()
