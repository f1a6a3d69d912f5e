"""Appending, as the rest of the package sees it."""

from dataclasses import replace

from autotune.backends.backend import Backend
from autotune.ops.append import inputs, operands, stock, verification
from autotune.ops.append.problem import Append
from autotune.ops.operation import Operation

_EXAMPLES = (
    Append(8, 2, 128, 333, dims=128, norm=1e-6),
    Append(8, 1, 64, 301, 3, batch=2, causal=True, window=200, sinks=True, dims=64, gain=1.25),
    Append(6, 2, 72, 77, 7, "float16", value_size=64, causal=True, dims=20, traditional=True),
    Append(2, 1, 256, 70, 2, causal=True),
)


def _stock_warmup(problem: Append, backend: Backend) -> Append | None:
    """On CUDA, MLX compiles kernels for the writes and the mask's arithmetic, at any size."""
    if backend.name != "cuda" or backend.simulated:
        return None
    return replace(problem, keys=64, rows=min(problem.row_range[1], 4), batch=1)


OPERATION = Operation(
    "append",
    frozenset({"append"}),
    Append.from_record,
    operands.unflatten,
    operands.matches,
    stock.stock_call,
    inputs.random_operands,
    verification.verify,
    _EXAMPLES,
    hard_cases=inputs.hard_cases,
    stock_warmup=_stock_warmup,
)
