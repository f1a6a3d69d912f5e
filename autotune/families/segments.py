"""Sizes the segments into which a grouped GEMM cuts each expert's rows, on every back end."""

from autotune.ops.experts.problem import ExpertProduct


def why_unsupported(problem: ExpertProduct) -> str | None:
    packing = problem.quantization
    if packing and problem.k % packing.group_size:
        return "it finds an expert's weights by K, which must be whole groups"
    return None if problem.sorted else "it needs rows that are sorted by expert"


def most(problem: ExpertProduct, m: int, height: int) -> int:
    """Count the segments that `m` sorted rows can make, if each expert leaves one partial."""
    return min(m, m // height + problem.experts)


def height_illegal(problem: ExpertProduct, height: int, least: int) -> str | None:
    """Say why a tile's height is far from an expert's mean rows. Uneven routing allows a range."""
    if height > max(4 * problem.rows_each, least) or 4 * height < min(problem.rows_each, 256):
        return "the tile's height does not suit the rows that an expert gets"
    return None


def padded_rows(problem: ExpertProduct, height: int) -> float:
    """Estimate the rows that are multiplied, with the unused part of each expert's last tile."""
    used = min(problem.m, problem.experts)
    return max(used * height, problem.m + used * height / 2)


def best_heights(problem: ExpertProduct, heights: tuple[int, ...], overhead: int) -> list[int]:
    """Sort heights by cost, if unpacking a tile's weights costs as much as `overhead` more rows."""
    return sorted(heights, key=lambda bm: padded_rows(problem, bm) * (1 + overhead / bm))
