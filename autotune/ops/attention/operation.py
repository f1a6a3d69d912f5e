"""Attention, as the rest of the package sees it."""

from dataclasses import replace

from autotune.backends.backend import Backend
from autotune.ops.attention import calls, gates, inputs, operands, stock, verification
from autotune.ops.attention.problem import Attention
from autotune.ops.formats import Quantization
from autotune.ops.operation import Function, Operation

_EXAMPLES = (
    Attention(8, 2, 128, 333),
    Attention(8, 1, 64, 301, 3, batch=2, causal=True, window=200, sinks=True, bounded=True),
    Attention(6, 2, 128, 290, 2, "float16", quantization=Quantization(8, 64), causal=True),
    Attention(6, 1, 96, 77, 7, "float16", 2, value_size=64, mask="boolean"),
    Attention(2, 1, 256, 70, quantization=Quantization(4, 64), mask="additive"),
)


def _stock_warmup(problem: Attention, backend: Backend) -> Attention | None:
    """On CUDA, MLX compiles kernels for a mask's arithmetic and for its fallback, at any size."""
    if backend.name != "cuda" or backend.simulated:
        return None
    if not problem.bounded and gates.stock_kernel(problem, backend, None).name != gates.FALLBACK:
        return None
    return replace(problem, keys=64, rows=min(problem.row_range[1], 4), batch=1)


OPERATION = Operation(
    "attention",
    frozenset({"attention"}),
    Attention.from_record,
    operands.unflatten,
    calls.matches,
    stock.stock_call,
    inputs.random_operands,
    verification.verify,
    _EXAMPLES,
    hard_cases=inputs.hard_cases,
    from_text=Attention.from_text,
    stock_kernel=gates.stock_kernel,
    stock_warmup=_stock_warmup,
    functions=(
        Function("mlx.core.fast", "scaled_dot_product_attention", calls.read_call),
        Function(
            "mlx_lm.models.base",
            "quantized_scaled_dot_product_attention",
            calls.read_quantized_call,
        ),
    ),
)
