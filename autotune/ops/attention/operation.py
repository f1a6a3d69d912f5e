"""Gathers the parts of the attention operation, with its examples."""

from dataclasses import replace
from functools import partial
from typing import TypeVar

from autotune.backends.backend import Backend
from autotune.ops.attention import calls, operands, stock, verification
from autotune.ops.attention.problem import Attention
from autotune.ops.attention.stock_kernels import FALLBACK, stock_kernel
from autotune.ops.formats import Quantization
from autotune.ops.operation import Operation

P = TypeVar("P", bound=Attention)

_EXAMPLES = (
    Attention(8, 2, 128, 333),
    Attention(8, 1, 64, 301, 3, batch=2, causal=True, window=200, sinks=True, bounded=True),
    Attention(6, 2, 128, 290, 2, "float16", quantization=Quantization(8, 64), causal=True),
    Attention(6, 1, 96, 77, 7, "float16", 2, value_size=64, mask="boolean"),
    Attention(2, 1, 256, 70, quantization=Quantization(4, 64), mask="additive"),
    Attention(4, 2, 64, 333, 150, causal=True, window=40, sinks=True),
    Attention(4, 2, 64, 90, 33, "float16", quantization=Quantization(4, 64), causal=True),
    Attention(1, 1, 136, 515, 513, value_size=8, causal=True),
)


def cuda_warmup(problem: P, backend: Backend) -> P | None:
    """Shrink a problem for whose mask or fallback MLX compiles kernels, which serve any size."""
    fused = not problem.bounded and stock_kernel(problem, backend, None).name != FALLBACK
    if fused or problem.prompt:
        return None
    return replace(problem, keys=64, rows=min(problem.row_range[1], 4), batch=1)


OPERATION = Operation(
    Attention,
    operands.SIGNATURE,
    stock.stock_call,
    verification.verify,
    _EXAMPLES,
    hard_cases=verification.hard_cases,
    program_call=stock.program_call,
    program_inputs=partial(operands.with_spare_slots, operands.SIGNATURE),
    setup_us=stock.planning_us,
    stock_kernel=stock_kernel,
    cuda_warmup=cuda_warmup,
    functions=(calls.ATTENTION, calls.QUANTIZED),
)
