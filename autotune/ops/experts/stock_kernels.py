"""The kernel that stock MLX picks for an expert product."""

from dataclasses import replace

from autotune.backends.backend import Backend
from autotune.backends.chips import Chip
from autotune.ops.experts.problem import ExpertProduct
from autotune.ops.operation import StockKernel

# MLX's quantized vector kernel on CUDA, which needs no compiling, takes fewer choices than this.
_LEAST_TILED = 8
_LEAST_GROUPED, _LEAST_ROWS_EACH = 16, 4
_ALIGNMENT = 128


def _grouped(problem: ExpertProduct) -> bool:
    enough = problem.choices >= max(_LEAST_GROUPED, _LEAST_ROWS_EACH * problem.experts)
    return problem.sorted and (enough or problem.quantization is None)


def stock_kernel(problem: ExpertProduct, backend: Backend, chip: Chip | None) -> StockKernel | None:
    if backend.name == "cpu" and chip is None:
        return None
    if _grouped(problem):
        return StockKernel.untiled(f"{problem.op} (sorted)", "Sorted rows are multiplied in tiles.")
    on_cuda = backend.name == "cuda" and chip is None
    if on_cuda and problem.quantization and problem.choices >= _LEAST_TILED:
        detail = "Each choice fills one row of a tile of 16, and reads its expert again."
        return StockKernel("gather_qmm", None, 15 / 16, detail)
    name = "gather_qmv" if problem.quantization else "gather_mv"
    return StockKernel.untiled(name, "Each choice is a vector product, and reads its expert again.")


def stock_warmup(problem: ExpertProduct, backend: Backend) -> ExpertProduct | None:
    """On CUDA, MLX builds a tiled quantized kernel for each format."""
    slow = problem.quantization and problem.choices >= _LEAST_TILED
    if backend.name != "cuda" or backend.simulated or not slow:
        return None
    n, k = (4 * _ALIGNMENT + size % _ALIGNMENT for size in (problem.n, problem.k))
    bare = (*problem.parts, problem)[0]
    return replace(bare, m=4 * _LEAST_GROUPED, n=n, k=k, experts=2, sorted=_grouped(problem))
