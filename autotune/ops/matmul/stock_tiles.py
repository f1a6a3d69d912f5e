"""How MLX's tiles cover a product."""

from autotune.ops.matmul.problem import Matmul
from autotune.ops.operation import StockKernel
from autotune.ops.problem import cdiv

Tile = tuple[int, int, int]


def tiled(name: str, tile: Tile, problem: Matmul, detail: str) -> StockKernel:
    area = tile_count(problem, tile[0], tile[1]) * tile[0] * tile[1]
    return StockKernel(name, tile, 1 - problem.m * problem.n / area, detail)


def tile_count(problem: Matmul, rows: int, columns: int) -> int:
    """How many tiles of this size cover the output."""
    return cdiv(problem.m, rows) * cdiv(problem.n, columns)


def weight_reads(passes: int) -> str:
    return "reads the weights " + {1: "once", 2: "twice"}.get(passes, f"{passes} times")
