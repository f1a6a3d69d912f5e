"""Microseconds to build one call, with and without the hooks: `python -m benchmarks.hook_cost`."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest

import autotune
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Matmul
from tests.models.forcing import force_plain

SIZE, CALLS, ROUNDS = 512, 200, 40


def each(call: Callable[[mx.array], object], rows: list[int]) -> float:
    inputs = [mx.zeros((1, m, SIZE)) for m in rows]
    start = time.perf_counter()
    for x in inputs:
        call(x)
    return (time.perf_counter() - start) / len(rows) * 1e6


def main() -> None:
    packed, dense = nn.QuantizedLinear(SIZE, SIZE, bias=False), nn.Linear(SIZE, SIZE, bias=False)
    w = dense.weight
    mx.eval(packed.parameters(), w)
    tuned = [Matmul(4, SIZE, SIZE, "float32", quantization=q) for q in (None, Quantization())]
    with tempfile.TemporaryDirectory() as folder:
        force_plain(Path(folder) / "tuning.db", pytest.MonkeyPatch(), tuned)
    print("| Call | Stock | No winner | Winner | No winner, at a new M |\n|---|---|---|---|---|")
    calls = {"nn.QuantizedLinear": packed, "nn.Linear": dense, "x @ w.T": lambda x: x @ w.T}
    for name, call in calls.items():
        rounds = []
        for start in range(100, 100 + ROUNDS * CALLS, CALLS):
            autotune.unpatch()
            stock = each(call, [4] * CALLS)
            autotune.patch()
            sizes = ([3] * CALLS, [4] * CALLS, list(range(start, start + CALLS)))
            rounds.append([stock, *(each(call, rows) for rows in sizes)])
        print(f"| `{name}` |", *(f"{min(times):.1f} |" for times in zip(*rounds, strict=True)))


if __name__ == "__main__":
    main()
