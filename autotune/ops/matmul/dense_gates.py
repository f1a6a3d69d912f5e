"""The gates of MLX 0.32.5's dense matmul and addmm on Metal. The first that matches wins."""

from autotune.backends.chips import Chip
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.stock_tiles import Tile, tile_count, tiled, weight_reads
from autotune.ops.operation import StockKernel
from autotune.ops.problem import cdiv

_WIDE_ROWS_PER_PASS = 5
_LARGE_OUTPUT = 2**20


def kernel(problem: Matmul, chip: Chip) -> StockKernel:
    """The kernel for a product with one weight."""
    if vector := _vector(problem, chip):
        return vector
    if chip.uses_nax(problem.dtype):
        return _thin_nax(problem) or _nax_split_k(problem, chip) or _nax(problem, chip)
    return _steel_split_k(problem, chip) or _steel(problem, chip)


def _is_half(problem: Matmul) -> bool:
    return problem.dtype != "float32"


def _vector(problem: Matmul, chip: Chip) -> StockKernel | None:
    m, n = problem.m, problem.n
    addmm = problem.epilogue.bias or problem.op == "addmm"
    if m == n == problem.batch == 1 and not addmm:
        return StockKernel.untiled("dot_product", "A kernel for one dot product.")
    few_rows = 2 <= m <= 15 and n >= 2 and problem.k % 4 == 0
    if few_rows and chip.generation >= 15 and problem.layout == "nt" and _is_half(problem):
        reads = weight_reads(cdiv(m, _WIDE_ROWS_PER_PASS))
        return StockKernel.untiled(
            "gemv_wide", f"A matrix-vector kernel for a few rows that {reads}."
        )
    if min(m, n) > 1:
        return None
    along_k = problem.layout[0] == "n" if n == 1 else problem.layout[1] == "t"
    if along_k:
        return StockKernel.untiled("gemv", "A matrix-vector kernel that reads the matrix along K.")
    return StockKernel.untiled(
        "gemv_t",
        "A matrix-vector kernel that reads the matrix across K, in blocks whose size is not "
        "established.",
    )


def _steel_split_k(problem: Matmul, chip: Chip) -> StockKernel | None:
    m, n, k = problem.m, problem.n, problem.k
    most_tiles = 2048 if chip.size_class in ("s", "d") else 1024
    if problem.batch > 1 or k < max(128, m, n) or tile_count(problem, 16, 16) > most_tiles:
        return None
    wanted = k // 16 // tile_count(problem, 32, 32)
    parts = min(1 << (max(wanted, 2) - 1).bit_length(), 32)
    tile = (16 if m < 40 else 32, 16 if n < 40 else 32, 16)
    detail = f"A tiled GEMM over {parts} parts of K, which a second launch adds up."
    return tiled("steel_split_k", tile, problem, detail)


def _steel(problem: Matmul, chip: Chip) -> StockKernel:
    detail = "A tiled GEMM on simdgroup matrices, in one launch."
    return tiled("steel", _steel_tile(problem, chip), problem, detail)


def _steel_tile(problem: Matmul, chip: Chip) -> Tile:
    square, deep, short = (64, 64, 16), (64, 32, 32), (32, 64, 16)
    nt = problem.layout == "nt"
    if chip.size_class in ("g", "p"):
        return deep if nt else square
    if chip.size_class != "d":
        return square
    if problem.batch * problem.m * problem.n >= _LARGE_OUTPUT:
        if not _is_half(problem) or problem.k < 2 * max(problem.m, problem.n):
            return square
        return deep if nt else short
    if _is_half(problem):
        return deep if nt else square
    return short if nt else deep


def _thin_nax(problem: Matmul) -> StockKernel | None:
    if problem.batch > 1 or not _is_half(problem) or problem.layout[0] == "t":
        return None
    if problem.layout[1] == "t":
        thin = min(problem.m, problem.n) <= 64
    else:
        thin = problem.n <= 64 and problem.k * problem.n < 2**31
    if not thin:
        return None
    ways = 4 if problem.m < 2048 else 2
    detail = f"A thin GEMM on the matrix units, with K split {ways} ways in each threadgroup."
    return tiled("thin_nax", (32, 32, 64), problem, detail)


def _nax_split_k(problem: Matmul, chip: Chip) -> StockKernel | None:
    k, longest = problem.k, max(problem.m, problem.n)
    if problem.batch > 1 or not (k >= 3 * longest or (longest <= 1024 and k > 2 * longest)):
        return None
    length = k // 2 if k <= 1024 else 1024 if k <= 2048 else 2048 if k <= 4096 else 4096
    small = problem.m + problem.n < 1024 or k <= 4096
    ultra = chip.size_class == "d"
    if ultra and longest <= 2048:
        small, length = True, min(length, 2048)
    large_tile = _nax_tile(problem, chip) if ultra else (128, 128, 512)
    detail = f"A GEMM on the matrix units over {cdiv(k, length)} parts of K, added up afterwards."
    return tiled("nax_split_k", (64, 64, 256) if small else large_tile, problem, detail)


def _nax(problem: Matmul, chip: Chip) -> StockKernel:
    detail = "A tiled GEMM on the matrix units, in one launch."
    return tiled("nax", _nax_tile(problem, chip), problem, detail)


def _nax_tile(problem: Matmul, chip: Chip) -> Tile:
    if chip.size_class in ("s", "c"):
        return 64, 128, 64 if problem.k >= 8192 and problem.k > problem.m + problem.n else 256
    if chip.size_class == "d":
        return (64, 128, 512) if problem.n > problem.m else (128, 64, 512)
    return 128, 128, 512
