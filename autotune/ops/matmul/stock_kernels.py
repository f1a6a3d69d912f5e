"""The kernel that stock MLX 0.32.5 picks for a problem on an Apple chip.

The gates were read from MLX and never watched on a Mac, and they assume dense operands at aligned
offsets. They explain a choice and seed a search; only measurement chooses a kernel.
"""

from dataclasses import replace

from autotune.backends.backend import Backend
from autotune.backends.chips import Chip
from autotune.ops.matmul import dense_gates, quantized_gates
from autotune.ops.matmul.problem import Epilogue, Matmul
from autotune.ops.operation import StockKernel


def stock_kernel(problem: Matmul, backend: Backend, chip: Chip | None) -> StockKernel | None:
    """Only the gates of Apple chips are known."""
    return stock_route(problem, chip) if chip else None


def stock_route(problem: Matmul, chip: Chip) -> StockKernel:
    """The route of the product. MLX multiplies a group weight by weight: this is the widest's."""
    if problem.extended:
        return StockKernel.untiled("none", "MLX has no extended-precision product on the GPU.")
    single, packing = _widest(problem), problem.quantization
    route = (
        quantized_gates.kernel(single, packing, chip)
        if packing
        else dense_gates.kernel(single, chip)
    )
    if not problem.group:
        return route
    scope = f"For the widest of {len(problem.group)} weights"
    return replace(route, detail=f"{scope}: {route.detail[0].lower()}{route.detail[1:]}")


def next_quantized_fast_m(problem: Matmul, chip: Chip) -> int | None:
    """The least greater M, up to 16, at which a quantized product moves to the matrix units.

    None if it is there already, or never gets there.
    """
    single, packing = _widest(problem), problem.quantization
    if packing is None or quantized_gates.takes_matrix_units(single, packing, chip):
        return None
    for m in range(problem.m + 1, quantized_gates.MOST_MATRIX_UNIT_ROWS + 1):
        if quantized_gates.takes_matrix_units(replace(single, m=m), packing, chip):
            return m
    return None


def _widest(problem: Matmul) -> Matmul:
    if not problem.group:
        return problem
    epilogue = Epilogue(bias=problem.epilogue.bias)
    return replace(problem, n=max(problem.group), group=(), epilogue=epilogue)
