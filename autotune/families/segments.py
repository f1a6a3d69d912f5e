"""What the grouped GEMMs of every back end know of the segments that their rows are cut into."""

from autotune.ops.experts.problem import ExpertProduct


def why_unsupported(problem: ExpertProduct) -> str | None:
    packing = problem.quantization
    if packing and problem.k % packing.group_size:
        return "it finds an expert's weights by K, which must be whole groups"
    return None if problem.sorted else "it needs rows that are sorted by expert"


def most(problem: ExpertProduct, m: int, height: int) -> int:
    """How many segments `m` sorted rows can make: each expert may leave one partial."""
    return min(m, m // height + problem.experts)


def height_illegal(problem: ExpertProduct, height: int, least: int) -> str | None:
    """Routing is uneven, so heights on both sides of an expert's mean share are worth a trial."""
    if height > max(4 * problem.rows_each, least) or 4 * height < min(problem.rows_each, 256):
        return "the tile's height does not suit the rows that an expert gets"
    return None


def padded_rows(problem: ExpertProduct, height: int) -> float:
    """About how many rows are multiplied, with the unused part of each expert's last tile."""
    used = min(problem.m, problem.experts)
    return max(used * height, problem.m + used * height / 2)


def best_heights(problem: ExpertProduct, heights: tuple[int, ...], overhead: int) -> list[int]:
    """Cheapest first, if unpacking a tile's weights costs as much as `overhead` more rows."""
    return sorted(heights, key=lambda bm: padded_rows(problem, bm) * (1 + overhead / bm))
