"""What it costs Python to build one call, with nothing evaluated."""

from collections.abc import Callable
from dataclasses import replace
from timeit import timeit

from autotune.dispatch.matmul import tuned_matmul, tuned_quantized_matmul
from autotune.dispatch.table import Table
from autotune.measure import timing
from autotune.ops.formats import Quantization
from autotune.ops.matmul.operands import random_operands
from autotune.ops.matmul.problem import Matmul

BASELINE = "x @ w.T"
_CALLS, _ROUNDS = 500, 15
_UNTUNED = Matmul(4, 4099, 4096)


def measure(table: Table) -> dict[str, float]:
    """Microseconds a call: `x @ w.T`, then each wrapper's miss and, given a winner, its hit."""
    operands = random_operands(_UNTUNED, 0)
    x, w = operands.x, operands.weights[0].values
    calls: dict[str, Callable[[], object]] = {BASELINE: lambda: x @ w.T}
    tuned = (c.winner.problem for c in table.choices.values() if c.winner and c.tuned)
    winners = [problem for problem in tuned if isinstance(problem, Matmul)]
    for name, packing in (("tuned_matmul", None), ("tuned_quantized_matmul", Quantization())):
        miss = replace(_UNTUNED, quantization=packing)
        while miss.key in table.choices:
            miss = replace(miss, n=miss.n + 1)
        calls[f"{name}, miss"] = _call(miss)
        alike = (p for p in winners if p.op == miss.op and p.layout == "nt" and p.batch == 1)
        if hit := next(alike, None):
            calls[f"{name}, hit"] = _call(hit)

    def sampler(call: Callable[[], object]) -> timing.Sampler:
        return lambda: timeit(call, number=_CALLS) / _CALLS * 1e6

    samples = timing.interleave({name: sampler(call) for name, call in calls.items()}, _ROUNDS)
    return {name: sorted(taken)[_ROUNDS // 2] for name, taken in samples.items()}


def _call(problem: Matmul) -> Callable[[], object]:
    operands = random_operands(problem, 0)
    x, (w, scales, biases, *_) = operands.x, operands.weights[0]
    if (packing := problem.quantization) is None:
        return lambda: tuned_matmul(x, w.T)
    group_size, bits, mode = packing.group_size, packing.bits, packing.mode
    return lambda: tuned_quantized_matmul(x, w, scales, biases, True, group_size, bits, mode)
