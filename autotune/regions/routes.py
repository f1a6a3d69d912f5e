"""The kernel that stock MLX 0.32.5 picks for a problem on an Apple chip.

The gates were read from MLX and never watched on a Mac, and they assume dense operands at aligned
offsets. They explain a choice and seed a search; only measurement chooses a kernel.
"""

from dataclasses import replace

from autotune.problem import Epilogue, Problem
from autotune.regions import dense, quantized
from autotune.regions.chips import Chip
from autotune.regions.route import Route

__all__ = ["Route", "next_quantized_fast_m", "stock_route"]


def stock_route(problem: Problem, chip: Chip) -> Route:
    """The route of the product. MLX multiplies a group weight by weight: this is the widest's."""
    if problem.extended:
        return Route.untiled("none", "MLX has no extended-precision product on the GPU.")
    single, packing = _widest(problem), problem.quantization
    route = quantized.route(single, packing, chip) if packing else dense.route(single, chip)
    if not problem.group:
        return route
    scope = f"For the widest of {len(problem.group)} weights"
    return replace(route, detail=f"{scope}: {route.detail[0].lower()}{route.detail[1:]}")


def next_quantized_fast_m(problem: Problem, chip: Chip) -> int | None:
    """The least greater M, up to 16, at which a quantized product moves to the matrix units.

    None if it is there already, or never gets there.
    """
    single, packing = _widest(problem), problem.quantization
    if packing is None or quantized.takes_matrix_units(single, packing, chip):
        return None
    for m in range(problem.m + 1, quantized.MOST_MATRIX_UNIT_ROWS + 1):
        if quantized.takes_matrix_units(replace(single, m=m), packing, chip):
            return m
    return None


def _widest(problem: Problem) -> Problem:
    if not problem.group:
        return problem
    epilogue = Epilogue(bias=problem.epilogue.bias)
    return replace(problem, n=max(problem.group), group=(), epilogue=epilogue)
