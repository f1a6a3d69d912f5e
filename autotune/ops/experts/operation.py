"""Gathers the parts of the experts operation, and names the kernel that stock MLX picks."""

from dataclasses import replace

from autotune.backends.backend import Backend
from autotune.backends.chips import Chip
from autotune.ops.experts import calls, expression, operands, verification
from autotune.ops.experts.problem import CLAMPED, ExpertProduct
from autotune.ops.formats import Quantization
from autotune.ops.operation import Operation, StockKernel

_Q4, _MXFP4 = Quantization(4, 64), Quantization.of(None, None, "mxfp4")
_EXAMPLES = (
    ExpertProduct(8, 77, 576, 12, quantization=_Q4),
    ExpertProduct(100, 77, 320, 3, quantization=_Q4, sorted=True),
    ExpertProduct(4, 45, 288, 5, quantization=_MXFP4, bias=True, activation=CLAMPED),
    ExpertProduct(2, 45, 320, 6, quantization=_Q4, combine=3, residual=True),
    ExpertProduct(1, 45, 320, 6, quantization=_Q4, combine=4, float32_scores=True),
    ExpertProduct(50, 192, 128, 3, quantization=_Q4, sorted=True, layout="nn"),
    ExpertProduct(14, 45, 264, 3, "float16"),
    ExpertProduct(70, 45, 264, 3, "float16", sorted=True, activation="swiglu"),
    ExpertProduct(2, 45, 320, 6, quantization=_Q4, activation="swiglu", shared=1, fanout=3),
    ExpertProduct(3, 45, 128, 6, quantization=_Q4, combine=3, shared=1, shared_gate=True),
    ExpertProduct(3, 21, 264, 4, "float16", activation="relu2", shared=2, fanout=2),
    ExpertProduct(2, 45, 192, 6, quantization=_Q4, combine=2, residual=True, shared=2),
)

# MLX's quantized vector kernel on CUDA, which needs no compiling, takes fewer choices than this.
_LEAST_TILED = 8
_LEAST_GROUPED, _LEAST_ROWS_EACH = 16, 4
_ALIGNMENT = 128


def _grouped(problem: ExpertProduct) -> bool:
    enough = problem.choices >= max(_LEAST_GROUPED, _LEAST_ROWS_EACH * problem.experts)
    return problem.sorted and (enough or problem.quantization is None)


def _stock_kernel(
    problem: ExpertProduct, backend: Backend, chip: Chip | None
) -> StockKernel | None:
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


def _cuda_warmup(problem: ExpertProduct, backend: Backend) -> ExpertProduct | None:
    """Shrink a tiled quantized product. MLX builds a kernel for each format."""
    if not problem.quantization or problem.choices < _LEAST_TILED:
        return None
    n, k = (4 * _ALIGNMENT + size % _ALIGNMENT for size in (problem.n, problem.k))
    m = 4 * _LEAST_GROUPED
    return replace(problem.bare, m=m, n=n, k=k, experts=2, sorted=_grouped(problem))


OPERATION = Operation(
    ExpertProduct,
    operands.SIGNATURE,
    expression.stock_call,
    verification.verify,
    _EXAMPLES,
    hard_cases=verification.hard_cases,
    ops=("gather_qmm", "gather_mm"),
    assemble=expression.assemble,
    stock_kernel=_stock_kernel,
    cuda_warmup=_cuda_warmup,
    functions=(calls.GATHER_QMM, calls.GATHER_MM),
)
