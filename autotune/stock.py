"""Keeps MLX's own functions from before any patching.

They are the baseline, the fallback, and what rewrites call. Code in this package multiplies
through them and never with `@`, which `patch()` may have replaced.
"""

import re

try:
    import mlx.core as mx
except ImportError as error:
    raise ImportError(
        f"mlx-autotune needs MLX ({error}). On Linux, install it with exactly one of the extras "
        "cpu, cuda12 and cuda13: for example, pip install '.[cpu]' in a clone."
    ) from error

LEAST_VERSION = (0, 32, 5)
# Why nothing may be patched or tuned: an older MLX lacks arguments that dispatch passes on.
TOO_OLD = (
    f"MLX {mx.__version__} is too old; upgrade to {'.'.join(map(str, LEAST_VERSION))} or later"
    if tuple(map(int, re.findall(r"\d+", mx.__version__)[:3])) < LEAST_VERSION
    else None
)

matmul = mx.matmul
addmm = mx.addmm
quantized_matmul = mx.quantized_matmul
compile = mx.compile
export_function = mx.export_function
rms_norm = mx.fast.rms_norm
rope = mx.fast.rope
metal_kernel = mx.fast.metal_kernel
attention = mx.fast.scaled_dot_product_attention
gated_delta = mx.fast.gated_delta_update
vjp = mx.vjp
gather_mm = mx.gather_mm
gather_qmm = mx.gather_qmm
matmul_operator = mx.array.__matmul__


def on_cuda() -> bool:
    """Say whether MLX now runs on an NVIDIA card."""
    return mx.cuda.is_available() and mx.default_device().type == mx.gpu
