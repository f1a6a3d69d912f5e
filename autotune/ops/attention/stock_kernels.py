"""Says whether stock MLX 0.32.5 fuses an attention or falls back, and why.

The rules were read from MLX's release libraries. They explain, and never choose a kernel.
"""

from autotune.backends import chips
from autotune.backends.backend import Backend
from autotune.backends.chips import Chip
from autotune.ops.attention.problem import Attention
from autotune.ops.operation import StockKernel

FALLBACK = "sdpa_fallback"
_VECTOR_SIZES = {(64, 64), (96, 96), (128, 128), (256, 256), (192, 128), (96, 64)}
_SPLIT_SIZES = {(size, size) for size in (64, 96, 128, 192, 256)}
_FULL_SIZES = {(64, 64), (72, 72), (80, 80), (96, 96), (128, 128), (96, 64)}
_CUDA_VECTOR_SIZES = {(size, size) for size in (64, 96, 128, 256)}
_M5 = 17


def stock_kernel(problem: Attention, backend: Backend, chip: Chip | None) -> StockKernel:
    problem = problem.unreplayed
    if chip is None and backend.name == "metal":
        chip = chips.of_device(backend.device, backend.environment)
    if problem.quantization:
        if chip is None and backend.name == "cuda":
            detail = "mlx-lm's products with a quantized cache raise an error on CUDA, so the "
            return StockKernel.untiled("dequantize", detail + "baseline dequantizes it first.")
        return _fallback("no fused kernel takes a quantized cache, and each head reads it again")
    if chip:
        return _on_metal(problem, chip)
    return _on_cuda(problem) if backend.name == "cuda" else _fallback("the CPU has no fused kernel")


def _fused(name: str, detail: str) -> StockKernel:
    return StockKernel.untiled(name, f"Fused: {detail}.")


def _fallback(reason: str) -> StockKernel:
    detail = f"MLX falls back to separate products and stores every score: {reason}."
    return StockKernel.untiled(FALLBACK, detail)


def _first(reasons: dict[str, object]) -> str | None:
    return next((reason for reason, holds in reasons.items() if holds), None)


def _size_words(problem: Attention) -> str:
    values = f" with values of {problem.value_size}" * (problem.value_size != problem.head_size)
    return f"heads of size {problem.head_size}{values}"


def _on_metal(problem: Attention, chip: Chip) -> StockKernel:
    sizes, packed = (problem.head_size, problem.value_size), problem.rows * problem.heads_per_kv
    if problem.rows > 8:
        if sizes in _FULL_SIZES:
            return _fused("sdpa_full", "the kernel for prompts, which does not split the keys")
        if problem.prompt and sizes in {(256, 256), (512, 512)}:
            detail = f"MLX fuses {_size_words(problem)} only for long prompts, and mostly on M5."
            return StockKernel.of_unknown_tile("sdpa_full_or_fallback", detail)
        return _fallback(f"from 9 query rows, no fused kernel takes {_size_words(problem)}")
    if sizes == (512, 512):
        if problem.rows > 1 or problem.heads_per_kv != 8 or problem.keys < 1024 or problem.mask:
            return _fallback(
                "heads of size 512 are fused only for one row, 8 heads to a KV head, "
                "1024 keys or more, and no array mask"
            )
    elif packed > 32:
        return _split_kv(problem, chip)
    elif sizes not in _VECTOR_SIZES:
        return _fallback(f"the vector kernel does not take {_size_words(problem)}")
    shares = (problem.heads_per_kv, sizes) in {
        (8, (64, 64)),
        *((g, (128, 128)) for g in (8, 12, 16)),
    }
    plain = not (problem.mask or problem.sinks or problem.window)
    if shares and plain and problem.rows == 1 and problem.keys >= 8192:
        return _fused("sdpa_vector", "the heads that share a KV head also share their reads")
    reads = f"{packed} times, once for each head and row" if packed > 1 else "once"
    return _fused("sdpa_vector", f"it reads the cache {reads}")


def _split_kv(problem: Attention, chip: Chip) -> StockKernel:
    packed, sizes = problem.rows * problem.heads_per_kv, (problem.head_size, problem.value_size)
    lack = _first(
        {
            "takes at most 128": packed > 128,
            f"does not take {_size_words(problem)}": sizes not in _SPLIT_SIZES,
            "takes no array mask": problem.mask,
            "takes no sinks": problem.sinks,
            "takes no window": problem.window,
            "needs 128 keys": problem.keys < 128,
            "needs two KV heads before M5": problem.kv_heads < 2 and chip.generation < _M5,
        }
    )
    if lack is None:
        return _fused("sdpa_split_kv", "it packs heads and rows into tiles, and splits the keys")
    return _fallback(
        f"{packed} rows share each KV head, the vector kernel takes at most 32, "
        f"and the split-KV kernel {lack}"
    )


def _on_cuda(problem: Attention) -> StockKernel:
    sizes, masked = (problem.head_size, problem.value_size), problem.mask
    vector = _first(
        {
            "takes no array mask": masked,
            "takes at most 3 query rows": problem.rows > 3,
            f"does not take {_size_words(problem)}": sizes not in _CUDA_VECTOR_SIZES,
        }
    )
    cudnn = _first(
        {
            "does not take float32": problem.dtype == "float32",
            f"does not take {_size_words(problem)}": any(s % 8 or s > 128 for s in sizes),
            "takes no array mask with one query row": masked and problem.rows == 1,
            "needs 256 keys with one query row": problem.keys < 256 and problem.rows == 1,
        }
    )
    if vector and cudnn:
        return _fallback(f"its vector kernel {vector}, and cuDNN {cudnn}")
    if cudnn:
        return _fused("sdpa_vector", f"MLX's vector kernel, since cuDNN {cudnn}")
    if vector:
        return _fused("cudnn", f"cuDNN, since MLX's vector kernel {vector}")
    return _fused("cudnn_or_vector", "both cuDNN and MLX's vector kernel take this shape")
