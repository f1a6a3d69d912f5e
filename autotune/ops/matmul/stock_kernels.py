"""Names the kernel that stock MLX 0.32.5 picks for a product on an Apple chip.

The rules were read from MLX and never watched on a Mac, and they assume dense operands at aligned
offsets. They explain a choice and start a search; only measurement chooses a kernel.
"""

from dataclasses import replace

from autotune.backends.backend import Backend
from autotune.backends.chips import Chip
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Epilogue, Matmul
from autotune.ops.operation import StockKernel
from autotune.ops.problem import cdiv

Tile = tuple[int, int, int]

_WIDE_ROWS_PER_PASS = 5
_LARGE_OUTPUT = 2**20
_MOST_MATRIX_UNIT_ROWS = 16
_QMM_TILE = (32, 32, 32)
# The steps of K that qmv_fast takes, for each bit width.
_FAST_STEPS = {1: 1024, 2: 512, 3: 512, 4: 512, 5: 512, 6: 256, 8: 256}


def stock_kernel(problem: Matmul, backend: Backend, chip: Chip | None) -> StockKernel | None:
    """Name the kernel, or give None: only the rules for Apple chips are known."""
    return stock_route(problem, chip) if chip else None


def stock_route(problem: Matmul, chip: Chip) -> StockKernel:
    """Name the kernel. MLX multiplies a group weight by weight, and this is the widest's."""
    if problem.extended:
        return StockKernel.untiled("none", "MLX has no extended-precision product on the GPU.")
    single, packing = _widest(problem), problem.quantization
    route = _quantized(single, packing, chip) if packing else _dense(single, chip)
    if not problem.group:
        return route
    scope = f"For the widest of {len(problem.group)} weights"
    return replace(route, detail=f"{scope}: {route.detail[0].lower()}{route.detail[1:]}")


def next_quantized_fast_m(problem: Matmul, chip: Chip) -> int | None:
    """Find the least greater M, up to 16, at which a quantized product moves to the matrix units.

    None if it is there already, or never gets there.
    """
    single, packing = _widest(problem), problem.quantization
    if packing is None or _takes_matrix_units(single, packing, chip):
        return None
    for m in range(problem.m + 1, _MOST_MATRIX_UNIT_ROWS + 1):
        if _takes_matrix_units(replace(single, m=m), packing, chip):
            return m
    return None


def _widest(problem: Matmul) -> Matmul:
    if not problem.group:
        return problem
    epilogue = Epilogue(bias=problem.epilogue.bias)
    return replace(problem, n=max(problem.group), group=(), epilogue=epilogue)


def _tiled(name: str, tile: Tile, problem: Matmul, detail: str) -> StockKernel:
    area = _tile_count(problem, tile[0], tile[1]) * tile[0] * tile[1]
    return StockKernel(name, tile, 1 - problem.m * problem.n / area, detail)


def _tile_count(problem: Matmul, rows: int, columns: int) -> int:
    """Count the tiles of this size that cover the output."""
    return cdiv(problem.m, rows) * cdiv(problem.n, columns)


def _weight_reads(passes: int) -> str:
    return "reads the weights " + {1: "once", 2: "twice"}.get(passes, f"{passes} times")


def _dense(problem: Matmul, chip: Chip) -> StockKernel:
    """Pick the kernel for one dense weight. The first rule that matches wins."""
    if vector := _dense_vector(problem, chip):
        return vector
    if chip.uses_nax(problem.dtype):
        return _thin_nax(problem) or _nax_split_k(problem, chip) or _nax(problem, chip)
    return _steel_split_k(problem, chip) or _steel(problem, chip)


def _is_half(problem: Matmul) -> bool:
    return problem.dtype != "float32"


def _dense_vector(problem: Matmul, chip: Chip) -> StockKernel | None:
    m, n = problem.m, problem.n
    addmm = problem.epilogue.bias or problem.op == "addmm"
    if m == n == problem.batch == 1 and not addmm:
        return StockKernel.untiled("dot_product", "A kernel for one dot product.")
    few_rows = 2 <= m <= 15 and n >= 2 and problem.k % 4 == 0
    if few_rows and chip.generation >= 15 and problem.layout == "nt" and _is_half(problem):
        reads = _weight_reads(cdiv(m, _WIDE_ROWS_PER_PASS))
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
    if problem.batch > 1 or k < max(128, m, n) or _tile_count(problem, 16, 16) > most_tiles:
        return None
    wanted = k // 16 // _tile_count(problem, 32, 32)
    parts = min(1 << (max(wanted, 2) - 1).bit_length(), 32)
    tile = (16 if m < 40 else 32, 16 if n < 40 else 32, 16)
    detail = f"A tiled GEMM over {parts} parts of K, which a second launch adds up."
    return _tiled("steel_split_k", tile, problem, detail)


def _steel(problem: Matmul, chip: Chip) -> StockKernel:
    detail = "A tiled GEMM on simdgroup matrices, in one launch."
    return _tiled("steel", _steel_tile(problem, chip), problem, detail)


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
    return _tiled("thin_nax", (32, 32, 64), problem, detail)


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
    return _tiled("nax_split_k", (64, 64, 256) if small else large_tile, problem, detail)


def _nax(problem: Matmul, chip: Chip) -> StockKernel:
    detail = "A tiled GEMM on the matrix units, in one launch."
    return _tiled("nax", _nax_tile(problem, chip), problem, detail)


def _nax_tile(problem: Matmul, chip: Chip) -> Tile:
    if chip.size_class in ("s", "c"):
        return 64, 128, 64 if problem.k >= 8192 and problem.k > problem.m + problem.n else 256
    if chip.size_class == "d":
        return (64, 128, 512) if problem.n > problem.m else (128, 64, 512)
    return 128, 128, 512


def _quantized(problem: Matmul, packing: Quantization, chip: Chip) -> StockKernel:
    """Pick the kernel for one quantized weight. The first rule that matches wins."""
    if problem.layout == "nn":
        return _untransposed(problem, packing, chip)
    if _takes_matrix_units(problem, packing, chip):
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
        return _quantized_vector(problem, packing, chip)
    if (parts := _partitions(problem, packing)) > 1:
        detail = f"A tiled GEMM over {parts} parts of K, whose sums are stored as {problem.dtype}."
        return _tiled("qmm_split_k", _QMM_TILE, problem, detail)
    return _qmm(problem, packing, chip.uses_nax(problem.dtype) and problem.k % 64 == 0)


def _takes_matrix_units(problem: Matmul, packing: Quantization, chip: Chip) -> bool:
    """Say whether the product takes the fast path for a few rows."""
    if problem.layout != "nt" or problem.batch > 1 or problem.k % 128:
        return False
    rule = _affine_rule if packing.affine else _floating_rule
    fewest_rows, allowed = rule(problem, packing, chip)
    return allowed and fewest_rows <= problem.m <= _MOST_MATRIX_UNIT_ROWS


def _affine_rule(problem: Matmul, packing: Quantization, chip: Chip) -> tuple[int, bool]:
    n, k, ultra = problem.n, problem.k, chip.size_class == "d"
    if chip.nax:
        allowed = packing.bits >= 3 and problem.dtype != "float32" and n % 32 == 0
        return 4 if packing.bits == 4 else 6, allowed and n >= 512 and k >= 1024
    allowed = packing.bits >= 2 and n % 16 == 0 and min(n, k) >= 512
    if chip.generation <= 14:
        return 4 if ultra else 3, allowed and n * k >= 2**21
    return 4, allowed and (min(n, k) >= 4096 if ultra else n * k >= 2**20)


def _floating_rule(problem: Matmul, packing: Quantization, chip: Chip) -> tuple[int, bool]:
    m, n, k = problem.m, problem.n, problem.k
    if chip.nax:
        little_work = m < 8 or (m < 12 and m * n < 16384)
        least = 2048 if packing.mode == "nvfp4" and little_work else 1024
        return 6, chip.uses_nax(problem.dtype) and n % 32 == 0 and min(n, k) >= least
    if chip.size_class == "d":
        return 6, n % 16 == 0 and min(n, k) >= 4096
    return 6, n % 16 == 0 and min(n, k) >= 512 and n * k >= 2**22


def _vector_limit(problem: Matmul, chip: Chip) -> int:
    """Give the least M that is too many rows for a matrix-vector kernel."""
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
        and _tile_count(problem, _nax_rows(problem), 64) <= 128
    )


def _nax_rows(problem: Matmul) -> int:
    return 32 if problem.m <= 32 else 64


def _quantized_vector(problem: Matmul, packing: Quantization, chip: Chip) -> StockKernel:
    m, k, bits = problem.m, problem.k, packing.bits
    if (k == 128 and bits in (1, 2, 4, 8)) or (k == 64 and bits in (2, 4, 8)):
        return StockKernel.untiled("qmv_quad", "A matrix-vector kernel for a very short K.")
    if m >= 2 and (not packing.affine or chip.generation >= 15):
        reads = _weight_reads(cdiv(m, 8 if packing.affine else 5))
        return StockKernel.untiled(
            "qmv_wide", f"A matrix-vector kernel for a few rows that {reads}."
        )
    name = "qmv" if k % _FAST_STEPS[bits] else "qmv_fast"
    return StockKernel.untiled(name, f"A matrix-vector kernel for one row that {_weight_reads(m)}.")


def _partitions(problem: Matmul, packing: Quantization) -> int:
    if problem.batch > 1:
        return 1
    step = max(32, packing.group_size)
    most = min(512 // _tile_count(problem, 32, 32), problem.k // step)
    return next((count for count in range(most, 1, -1) if problem.k % (count * step) == 0), 1)


def _qmm(problem: Matmul, packing: Quantization, nax: bool) -> StockKernel:
    if nax:
        detail = (
            "A tiled GEMM on the matrix units; this is MLX 0.32.2's tile, "
            "and the current one is not established."
        )
        return _tiled("qmm_nax", (_nax_rows(problem), 64, 64), problem, detail)
    doubt = "; some large 4-bit products take a 64-wide tile, by a rule that is not established"
    detail = f"A tiled GEMM that unpacks the weights as it goes{doubt * (packing.bits == 4)}."
    return _tiled("qmm", _QMM_TILE, problem, detail)


def _untransposed(problem: Matmul, packing: Quantization, chip: Chip) -> StockKernel:
    if problem.m >= 4:
        aligned = problem.k % 64 == problem.n % 64 == 0
        return _qmm(problem, packing, chip.uses_nax(problem.dtype) and packing.affine and aligned)
    if problem.k < 1024:
        return StockKernel.untiled(
            "qvm", f"A vector-matrix kernel that {_weight_reads(problem.m)}."
        )
    parts = 32 if problem.k > 8192 else 8
    return StockKernel.untiled("qvm_split_k", f"A vector-matrix kernel over {parts} parts of K.")
