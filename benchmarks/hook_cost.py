"""Microseconds to build one call, with and without dispatch: `python -m benchmarks.hook_cost`."""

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
Call = Callable[[mx.array], object]


def each(call: Call, rows: list[int]) -> float:
    inputs = [mx.zeros((1, m, SIZE)) for m in rows]
    start = time.thread_time()
    for x in inputs:
        call(x)
    return (time.thread_time() - start) / len(rows) * 1e6


def main() -> None:
    packed, dense = nn.QuantizedLinear(SIZE, SIZE, bias=False), nn.Linear(SIZE, SIZE, bias=False)
    w, (q, scales, biases) = dense.weight, mx.quantize(dense.weight)
    mx.eval(packed.parameters(), w, q, scales, biases)
    tuned = [Matmul(4, SIZE, SIZE, "float32", quantization=q) for q in (None, Quantization())]
    with tempfile.TemporaryDirectory() as folder:
        force_plain(Path(folder) / "tuning.db", pytest.MonkeyPatch(), tuned)
    calls: dict[str, tuple[Call, Call]] = {
        "nn.QuantizedLinear": (packed, packed),
        "nn.Linear": (dense, dense),
        "x @ w.T": (lambda x: x @ w.T, lambda x: x @ w.T),
        "tuned_matmul": (
            lambda x: x @ w.T,
            lambda x: autotune.tuned_matmul(x, w, transpose_b=True),
        ),
        "tuned_quantized_matmul": (
            lambda x: mx.quantized_matmul(x, q, scales, biases),
            lambda x: autotune.tuned_quantized_matmul(x, q, scales, biases),
        ),
    }
    print("| Call | Stock | No winner | Winner | No winner, at a new M |\n|---|---|---|---|---|")
    for name, (theirs, ours) in calls.items():
        rounds = []
        for start in range(100, 100 + ROUNDS * CALLS, CALLS):
            autotune.unpatch()
            stock = each(theirs, [4] * CALLS)
            autotune.patch()
            sizes = ([3] * CALLS, [4] * CALLS, list(range(start, start + CALLS)))
            rounds.append([stock, *(each(ours, rows) for rows in sizes)])
        print(f"| `{name}` |", *(f"{min(times):.1f} |" for times in zip(*rounds, strict=True)))


if __name__ == "__main__":
    main()
