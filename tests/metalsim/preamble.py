"""Reads Metal headers from the installed MLX package."""

import re
from pathlib import Path

import mlx.core as mx

INCLUDE = Path(mx.__file__).parent / "include"
KERNELS = "mlx/backend/metal/kernels"
_QUOTED_INCLUDE = re.compile(r'^#include "([^"]+)"$', re.MULTILINE)


def preamble() -> str:
    """The text that MLX puts before every custom kernel."""
    return _expand(f"{KERNELS}/utils.h", set())


def header(*names: str) -> str:
    """Some of MLX's kernel headers, with whatever they include that the preamble does not hold."""
    seen: set[str] = set()
    _expand(f"{KERNELS}/utils.h", seen)
    return "".join(_expand(f"{KERNELS}/{name}", seen) for name in names)


def _expand(name: str, seen: set[str]) -> str:
    if name in seen:
        return ""
    seen.add(name)
    text = (INCLUDE / name).read_text(encoding="utf-8").replace("#pragma once", "")
    return _QUOTED_INCLUDE.sub(lambda match: _expand(match[1], seen), text) + "\n"
