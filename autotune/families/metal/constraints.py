"""Gives the reasons that several Metal families share for refusing a problem or a point."""

from math import gcd

from autotune.backends.backend import Backend
from autotune.families.metal.launch import Tiling, x_along_k
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import LARGEST_EXACT_M

# A tile has at most 256 lines, so with this pitch every offset within it fits in 32 bits.
LONGEST_SIDE = 2**22
# A thread has 128 registers of 32 bits. Addresses and counters need some, and a spill is ruinous.
DATA_REGISTERS = 104


def dense_unsupported(problem: Matmul) -> str | None:
    if problem.quantization:
        return "it multiplies dense weights, and these are quantized"
    return standard_unsupported(problem)


def quantized_unsupported(problem: Matmul) -> str | None:
    if not problem.quantization:
        return "it multiplies quantized weights, and these are dense"
    return standard_unsupported(problem)


def standard_unsupported(problem: Matmul) -> str | None:
    """Say why no kernel of standard precision covers the problem."""
    if problem.extended:
        return "it does not compute in extended precision"
    if problem.quantization and problem.quantization.bits == 1:
        return "it does not unpack 1-bit weights"
    return size_unsupported(problem)


def packed_along_k_unsupported(problem: Matmul) -> str | None:
    if problem.quantization and problem.layout != "nt":
        return "it needs weights packed along K (transpose=True), not transpose=False"
    return None


def size_unsupported(problem: Matmul) -> str | None:
    if max(problem.m, problem.n, problem.k, problem.batch) > LONGEST_SIDE:
        return f"it needs M, N, K and the batch each to be at most {LONGEST_SIDE}"
    return None


def rows_unsupported(problem: Matmul) -> str | None:
    """Say why a kernel cannot read x straight from device memory, along its rows."""
    return None if x_along_k(problem) else "it needs a left operand that is not transposed"


def dense_skinny_unsupported(problem: Matmul, backend: Backend) -> str | None:
    return dense_unsupported(problem) or _skinny_unsupported(problem)


def quantized_skinny_unsupported(problem: Matmul, backend: Backend) -> str | None:
    return quantized_unsupported(problem) or _skinny_unsupported(problem)


def _skinny_unsupported(problem: Matmul) -> str | None:
    if not 2 <= problem.m <= LARGEST_EXACT_M:
        return f"it serves M of 2 to {LARGEST_EXACT_M}"
    return rows_unsupported(problem) or packed_along_k_unsupported(problem)


def shortest_run(packing: Quantization) -> int:
    """Return the fewest codes that fill whole 32-bit words."""
    return 32 // gcd(32, packing.bits)


def run_illegal(problem: Matmul, length: int) -> str | None:
    """Say why a lane cannot read `length` adjacent weights by itself."""
    if packing := problem.quantization:
        if length % shortest_run(packing):
            return f"{length} codes of {packing.bits} bits are not whole words"
        if length > packing.group_size:
            return f"{length} codes would span two groups"
    return None


def weight_registers(problem: Matmul, count: int) -> int:
    """Count the registers that `count` weights fill as they are stored."""
    packing = problem.quantization
    return count * (packing.bits if packing else 8 * problem.item_bytes) // 32


def register_illegal(registers: int) -> str | None:
    if registers > DATA_REGISTERS:
        return f"a thread would hold {registers} registers of data, and spill"
    return None


def limit_illegal(tiling: Tiling, backend: Backend) -> str | None:
    if tiling.staging_bytes > backend.limits.shared_bytes:
        return f"it needs {tiling.staging_bytes} bytes of threadgroup memory, over the limit"
    if tiling.threads > backend.limits.threads:
        return f"it needs {tiling.threads} threads in a group, over the limit"
    return None


def oversized(tile: int, size: int, smallest: int) -> bool:
    """Tell whether a tile half as large, but at least `smallest`, would cover `size` too."""
    return tile >= 2 * max(size, smallest)
