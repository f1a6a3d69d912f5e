"""Gathers the parts of the matmul operation, with its examples."""

from dataclasses import replace
from typing import Any

from autotune.backends.backend import Backend
from autotune.ops.formats import Quantization
from autotune.ops.matmul import calls, expression, operands, stock_kernels, verification
from autotune.ops.matmul.problem import Epilogue, Matmul
from autotune.ops.operation import Operation

_Q4 = Quantization(4, 64)
_FULL, _GATED = Epilogue(True, "gelu", True), Epilogue(activation="swiglu")
_GEGLU = Epilogue(activation="geglu_tanh")
_GEMMA_NORM: dict[str, Any] = {"norm": 1e-6, "unit_offset": True}
_EXAMPLES = (
    Matmul(4, 301, 576, "bfloat16", quantization=_Q4),
    Matmul(1, 301, 576, "bfloat16", quantization=_Q4, group=(201, 50, 50)),
    Matmul(2, 301, 576, "bfloat16", quantization=_Q4, group=(200, 95, 3, 3), norm=1e-6),
    Matmul(2, 302, 576, "float16", quantization=_Q4, group=(151, 151), epilogue=_GATED, norm=1e-5),
    Matmul(40, 192, 141, "bfloat16", "nn", _Q4),
    Matmul(3, 192, 141, "bfloat16", "nn", _Q4),
    Matmul(5, 301, 520, "bfloat16"),
    Matmul(1, 301, 520, "float16", batch=2),
    Matmul(
        3, 302, 528, quantization=Quantization(4, 16, "nvfp4"), group=(151, 151), epilogue=_GATED
    ),
    Matmul(1, 302, 520, "float16", group=(151, 151), epilogue=_GATED),
    Matmul(45, 141, 1088, "float16", quantization=Quantization(8, 32)),
    Matmul(45, 141, 2056, "bfloat16"),
    Matmul(3, 141, 512, "float16", quantization=Quantization(3, 32), epilogue=_FULL),
    Matmul(1, 141, 512, "bfloat16", quantization=Quantization.of(None, None, "mxfp4")),
    Matmul(3, 141, 515, "float32", "nn", epilogue=_FULL),
    Matmul(1, 141, 515, "float32", "nn"),
    Matmul(70, 77, 1027, "float32", "tn"),
    Matmul(1, 302, 576, quantization=_Q4, group=(151, 151), epilogue=_GEGLU, **_GEMMA_NORM),
    Matmul(4, 141, 520, "bfloat16", norm=1e-6),
    Matmul(4, 141, 512, "float16"),
    Matmul(2, 141, 576, quantization=_Q4, epilogue=Epilogue(activation="relu2")),
    Matmul(2, 16, 24, "float32"),
    Matmul(33, 45, 1027, "float32", "nn", precision="extended"),
)
# MLX's vector kernels on CUDA, which need no compiling, take fewer rows than this.
_LEAST_TILED_M = 8
_TILE_HEIGHTS = (16, 32, 64)
_ALIGNMENT = 128


def _cuda_warmup(problem: Matmul, backend: Backend) -> Matmul | None:
    """Shrink a tiled quantized product. MLX builds a kernel for each format and tile height."""
    tiled = problem.m * problem.batch >= _LEAST_TILED_M or problem.layout != "nt"
    if not (problem.quantization and tiled):
        return None
    m = next((height for height in _TILE_HEIGHTS if problem.m <= height), _TILE_HEIGHTS[-1])
    n, k = (4 * _ALIGNMENT + size % _ALIGNMENT for size in (problem.widths[0], problem.k))
    return replace(problem.bare, m=m, n=n, k=k, batch=1)


OPERATION = Operation(
    Matmul,
    operands.SIGNATURE,
    expression.stock_call,
    verification.verify,
    _EXAMPLES,
    hard_cases=verification.near_the_range,
    ops=("matmul", "addmm", "quantized_matmul", "linear", "extended_matmul"),
    assemble=expression.assemble,
    stock_kernel=stock_kernels.stock_kernel,
    cuda_warmup=_cuda_warmup,
    functions=(calls.MATMUL, calls.OPERATOR, calls.ADDMM, calls.QUANTIZED),
)
