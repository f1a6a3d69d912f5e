"""The value that describes one of MLX's kernels at work on one problem."""

from dataclasses import dataclass
from typing import Self

from autotune.problem import Problem, cdiv

Tile = tuple[int, int, int]


@dataclass(frozen=True, slots=True)
class Route:
    """The kernel that stock MLX picks.

    Attributes:
        tile: BM, BN and BK; None if the kernel has no tile or its tile is not established.
        padding: The share of the computed tile area that lies outside the output, from 0 to 1.
        detail: One sentence for users.
    """

    name: str
    tile: Tile | None
    padding: float
    detail: str

    @classmethod
    def untiled(cls, name: str, detail: str) -> Self:
        return cls(name, None, 0.0, detail)

    @classmethod
    def tiled(cls, name: str, tile: Tile, problem: Problem, detail: str) -> Self:
        area = tile_count(problem, tile[0], tile[1]) * tile[0] * tile[1]
        return cls(name, tile, 1 - problem.m * problem.n / area, detail)


def tile_count(problem: Problem, rows: int, columns: int) -> int:
    """How many tiles of this size cover the output."""
    return cdiv(problem.m, rows) * cdiv(problem.n, columns)


def weight_reads(passes: int) -> str:
    return "reads the weights " + {1: "once", 2: "twice"}.get(passes, f"{passes} times")
