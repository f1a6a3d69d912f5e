"""`extended_matmul` on pairs that are already on the GPU, beside NumPy's float64.

mlx-autotune tune 2048x2048x2048 --precision extended
python benchmarks/extended.py
"""

import os
from statistics import median
from timeit import repeat

import mlx.core as mx
import numpy as np

import autotune
from autotune.ops.matmul.expression import split_float64

SIZE = 2048


def milliseconds(call):
    return median(repeat(call, number=1, repeat=12)[3:]) * 1e3


def main():
    a, b = np.random.default_rng(0).normal(size=(2, SIZE, SIZE))
    pairs = [tuple(part + 0 for part in split_float64(matrix)) for matrix in (a, b)]
    mx.eval(pairs)
    ours = milliseconds(lambda: mx.eval(autotune.extended_matmul(*pairs)))
    theirs = milliseconds(lambda: a @ b)
    high, low = autotune.extended_matmul(*pairs)
    error = np.linalg.norm(np.array(high, np.float64) + np.array(low) - a @ b)
    print(f"extended_matmul {ours:.2f} ms, NumPy on {os.cpu_count()} cores {theirs:.2f} ms")
    print(f"{theirs / ours:.1f}x, relative error {error / np.linalg.norm(a @ b):.1e}")
    print(autotune.stats())


if __name__ == "__main__":
    main()
