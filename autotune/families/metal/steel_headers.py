"""MLX's block loader and block MMA, read from the installed package's headers."""

import hashlib
import re
from functools import cache
from pathlib import Path

import mlx.core as mx

INCLUDE_FOLDER = Path(mx.__file__).parent / "include"
_ROOTS = (
    "mlx/backend/metal/kernels/steel/gemm/loader.h",
    "mlx/backend/metal/kernels/steel/gemm/mma.h",
)
# The headers, comments and spacing aside, that kernels/metal/gemm_steel.metal has been tested with.
# To admit others, add their fingerprint and run the Metal tests.
TESTED = frozenset({"912d58e333c34a4f"})
_INCLUDE = re.compile(r'^#include "([^"]+)"$', re.MULTILINE)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)


@cache
def text() -> str:
    """The headers with their includes written out, or nothing if one cannot be read."""
    seen: set[str] = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        # Their comments are not ASCII, which a custom kernel's source must be.
        source = _COMMENT.sub("", (INCLUDE_FOLDER / name).read_text(encoding="utf-8"))
        return _INCLUDE.sub(lambda match: expand(match[1]), source.replace("#pragma once", ""))

    try:
        return "\n".join(map(expand, _ROOTS)) + "\n"
    except (OSError, UnicodeDecodeError):
        return ""


@cache
def why_unsupported() -> str | None:
    """Why the installed headers cannot be used, or None."""
    if not text():
        return f"MLX {mx.__version__} is installed without readable steel headers"
    fingerprint = hashlib.sha256("".join(text().split()).encode()).hexdigest()[:16]
    if fingerprint not in TESTED:
        return f"the steel headers of MLX {mx.__version__} ({fingerprint}) are not ones tested here"
    return None
