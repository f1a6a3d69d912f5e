"""Searches MLX's own steel templates, read from its installed headers, with our epilogue."""

import hashlib
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import mlx.core as mx

from autotune.backends.backend import Backend
from autotune.families.family import Params
from autotune.families.metal import constraints, launch, tiled_gemm
from autotune.ops.matmul.problem import Matmul
from autotune.ops.matmul.regions import Region

INCLUDE_FOLDER = Path(mx.__file__).parent / "include"
_HEADERS = (
    "mlx/backend/metal/kernels/steel/gemm/loader.h",
    "mlx/backend/metal/kernels/steel/gemm/mma.h",
)
# The headers, comments and spacing aside, that kernels/metal/gemm_steel.metal has been tested with.
# To admit others, add their fingerprint and run the Metal tests.
TESTED = frozenset({"912d58e333c34a4f"})
_INCLUDE = re.compile(r'^#include "([^"]+)"$', re.MULTILINE)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)


@cache
def header_text() -> str:
    """Return the headers with their includes expanded, or nothing if one cannot be read."""
    seen: set[str] = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        # Their comments are not ASCII, which a custom kernel's source must be.
        source = _COMMENT.sub("", (INCLUDE_FOLDER / name).read_text(encoding="utf-8"))
        return _INCLUDE.sub(lambda match: expand(match[1]), source.replace("#pragma once", ""))

    try:
        return "\n".join(map(expand, _HEADERS)) + "\n"
    except (OSError, UnicodeDecodeError):
        return ""


@cache
def headers_unsupported() -> str | None:
    """Say why the installed headers cannot be used, or return None."""
    if not header_text():
        return f"MLX {mx.__version__} is installed without readable steel headers"
    fingerprint = hashlib.sha256("".join(header_text().split()).encode()).hexdigest()[:16]
    if fingerprint not in TESTED:
        return f"the steel headers of MLX {mx.__version__} ({fingerprint}) are not ones tested here"
    return None


SOURCE = "metal/gemm_steel.metal"
SPACE = {
    "bm": (8, 16, 32, 64, 128),
    "bn": (16, 32, 64, 128),
    "bk": (8, 16, 32, 64),
    "wm": (1, 2, 4),
    "wn": (1, 2, 4),
    "pad": (0, tiled_gemm.PAD),
    "swizzle": (0, 1, 2, 3),
}
# Every tile in MLX's own table, of which it tries one, and two larger.
_TILES = (
    (64, 64, 16, 2, 2),
    (64, 64, 16, 1, 2),
    (64, 32, 32, 2, 2),
    (32, 64, 16, 1, 2),
    (64, 64, 32, 2, 2),
    (128, 64, 16, 4, 2),
)


def _why_unsupported(problem: Matmul, backend: Backend) -> str | None:
    if problem.gated:
        return (
            f"it multiplies one weight for each tile, and {problem.epilogue.activation} needs two"
        )
    return constraints.dense_unsupported(problem) or headers_unsupported()


def _tiling(problem: Matmul, params: Params) -> launch.Tiling:
    return launch.Tiling(
        SOURCE,
        params["bm"],
        params["bn"],
        params["wm"] * params["wn"],
        band=1 << params["swizzle"],
        staging_bytes=tiled_gemm.panel_bytes(problem, params, problem.item_bytes, params["pad"]),
        constants={
            **tiled_gemm.block_constants(params),
            "BK": params["bk"],
            "PAD": params["pad"],
        },
        borrowed=header_text(),
    )


def _why_illegal(problem: Matmul, params: Params, backend: Backend) -> str | None:
    bk, threads = params["bk"], 32 * params["wm"] * params["wn"]
    panels = (
        (params["bm"], launch.x_along_k(problem)),
        (params["bn"], launch.weight_along_k(problem)),
    )
    for outer, along_k in panels:
        lines = outer if along_k else bk
        if not lines <= threads <= outer * bk:
            return "MLX's loader needs each thread to read one part of one line of a panel"
    return tiled_gemm.tile_illegal(problem, params) or constraints.limit_illegal(
        _tiling(problem, params), backend
    )


def _first_guesses(problem: Matmul, backend: Backend) -> Iterator[Params]:
    for tile in _TILES:
        yield tiled_gemm.point(tile, pad=tiled_gemm.PAD, swizzle=2 if problem.m >= 512 else 0)


_family = launch.template(_tiling, _why_illegal, SOURCE)
FAMILY = _family("metal_mlx_steel", {Region.STEEL}, SPACE, _why_unsupported, _first_guesses)
