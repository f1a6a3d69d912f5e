"""The gates of MLX 0.32.5's quantized_matmul on Metal. The first that matches wins."""

from autotune.backends.chips import Chip
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.stock_tiles import tile_count, tiled, weight_reads
from autotune.ops.operation import StockKernel
from autotune.ops.problem import cdiv

MOST_MATRIX_UNIT_ROWS = 16
_QMM_TILE = (32, 32, 32)
# The steps of K that qmv_fast takes, for each bit width.
_FAST_STEPS = {1: 1024, 2: 512, 3: 512, 4: 512, 5: 512, 6: 256, 8: 256}


def kernel(problem: Matmul, packing: Quantization, chip: Chip) -> StockKernel:
    """The kernel for a product with one weight."""
    if problem.layout == "nn":
        return _untransposed(problem, packing, chip)
    if takes_matrix_units(problem, packing, chip):
        return StockKernel.of_unknown_tile(
            "qmv_nax" if chip.nax else "qmv_mma",
            "A matrix-unit kernel for a few rows, whose tile is not established.",
        )
    few_rows = problem.m < _vector_limit(problem, chip)
    early = problem.m >= 8 and problem.m * problem.n >= 16384
    if (early or not few_rows) and _nax_splits_k(problem, packing, chip):
        return StockKernel.of_unknown_tile(
            "qmm_nax_split_k",
            "A GEMM on the matrix units over parts of K, whose tile and count are not established.",
        )
    if few_rows:
        return _vector(problem, packing, chip)
    if (parts := _partitions(problem, packing)) > 1:
        detail = f"A tiled GEMM over {parts} parts of K, whose sums are stored as {problem.dtype}."
        return tiled("qmm_split_k", _QMM_TILE, problem, detail)
    return _qmm(problem, packing, chip.uses_nax(problem.dtype) and problem.k % 64 == 0)


def takes_matrix_units(problem: Matmul, packing: Quantization, chip: Chip) -> bool:
    """Whether the product takes the fast path for a few rows."""
    if problem.layout != "nt" or problem.batch > 1 or problem.k % 128:
        return False
    gate = _affine_gate if packing.affine else _floating_gate
    fewest_rows, allowed = gate(problem, packing, chip)
    return allowed and fewest_rows <= problem.m <= MOST_MATRIX_UNIT_ROWS


def _affine_gate(problem: Matmul, packing: Quantization, chip: Chip) -> tuple[int, bool]:
    n, k, ultra = problem.n, problem.k, chip.size_class == "d"
    if chip.nax:
        allowed = packing.bits >= 3 and problem.dtype != "float32" and n % 32 == 0
        return 4 if packing.bits == 4 else 6, allowed and n >= 512 and k >= 1024
    allowed = packing.bits >= 2 and n % 16 == 0 and min(n, k) >= 512
    if chip.generation <= 14:
        return 4 if ultra else 3, allowed and n * k >= 2**21
    return 4, allowed and (min(n, k) >= 4096 if ultra else n * k >= 2**20)


def _floating_gate(problem: Matmul, packing: Quantization, chip: Chip) -> tuple[int, bool]:
    m, n, k = problem.m, problem.n, problem.k
    if chip.nax:
        little_work = m < 8 or (m < 12 and m * n < 16384)
        least = 2048 if packing.mode == "nvfp4" and little_work else 1024
        return 6, chip.uses_nax(problem.dtype) and n % 32 == 0 and min(n, k) >= least
    if chip.size_class == "d":
        return 6, n % 16 == 0 and min(n, k) >= 4096
    return 6, n % 16 == 0 and min(n, k) >= 512 and n * k >= 2**22


def _vector_limit(problem: Matmul, chip: Chip) -> int:
    """The least M that is too many rows for a matrix-vector kernel."""
    if chip.size_class == "d":
        limits = (32, 18, 12)
    elif chip.generation >= 17:
        limits = (33, 25, 13)
    elif chip.generation >= 15:
        limits = (13, 15, 13)
    elif chip.generation >= 13:
        limits = (14, 10, 7 if (chip.generation, chip.size_class) == (13, "s") else 6)
    else:
        limits = (18, 12, 10)
    longest = max(problem.n, problem.k)
    return limits[(longest > 2048) + (longest > 4096)]


def _nax_splits_k(problem: Matmul, packing: Quantization, chip: Chip) -> bool:
    return (
        problem.batch == 1
        and chip.uses_nax(problem.dtype)
        and problem.n % 64 == 0
        and problem.k % (2 * max(64, packing.group_size)) == 0
        and tile_count(problem, _nax_rows(problem), 64) <= 128
    )


def _nax_rows(problem: Matmul) -> int:
    return 32 if problem.m <= 32 else 64


def _vector(problem: Matmul, packing: Quantization, chip: Chip) -> StockKernel:
    m, k, bits = problem.m, problem.k, packing.bits
    if (k == 128 and bits in (1, 2, 4, 8)) or (k == 64 and bits in (2, 4, 8)):
        return StockKernel.untiled("qmv_quad", "A matrix-vector kernel for a very short K.")
    if m >= 2 and (not packing.affine or chip.generation >= 15):
        reads = weight_reads(cdiv(m, 8 if packing.affine else 5))
        return StockKernel.untiled(
            "qmv_wide", f"A matrix-vector kernel for a few rows that {reads}."
        )
    name = "qmv" if k % _FAST_STEPS[bits] else "qmv_fast"
    return StockKernel.untiled(name, f"A matrix-vector kernel for one row that {weight_reads(m)}.")


def _partitions(problem: Matmul, packing: Quantization) -> int:
    if problem.batch > 1:
        return 1
    step = max(32, packing.group_size)
    most = min(512 // tile_count(problem, 32, 32), problem.k // step)
    return next((count for count in range(most, 1, -1) if problem.k % (count * step) == 0), 1)


def _qmm(problem: Matmul, packing: Quantization, nax: bool) -> StockKernel:
    if nax:
        detail = (
            "A tiled GEMM on the matrix units; this is MLX 0.32.2's tile, "
            "and the current one is not established."
        )
        return tiled("qmm_nax", (_nax_rows(problem), 64, 64), problem, detail)
    doubt = "; some large 4-bit products take a 64-wide tile, by a rule that is not established"
    detail = f"A tiled GEMM that unpacks the weights as it goes{doubt * (packing.bits == 4)}."
    return tiled("qmm", _QMM_TILE, problem, detail)


def _untransposed(problem: Matmul, packing: Quantization, chip: Chip) -> StockKernel:
    if problem.m >= 4:
        aligned = problem.k % 64 == problem.n % 64 == 0
        return _qmm(problem, packing, chip.uses_nax(problem.dtype) and packing.affine and aligned)
    if problem.k < 1024:
        return StockKernel.untiled("qvm", f"A vector-matrix kernel that {weight_reads(problem.m)}.")
    parts = 32 if problem.k > 8192 else 8
    return StockKernel.untiled("qvm_split_k", f"A vector-matrix kernel over {parts} parts of K.")
