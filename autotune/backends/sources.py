"""Reads kernel source from kernels/, and expands its quoted includes."""

import re
from functools import cache
from pathlib import Path

from autotune import locations

_DIRECTIVE = re.compile(r'^#(?:include "([^"]+)"|else|endif)\n', re.MULTILINE)
# The constant that asks for a norm's unit offset. A kernel without one is not given it at all.
UNIT_OFFSET = "UNIT_OFFSET"
_OFFSET_HEADERS = {"cuda": "cuda/unit_offset.cuh", "metal": "metal/unit_offset.h"}
# Kernels put this around each read of a norm's weight, which may nest parentheses two deep.
_PLUS_OFFSET = re.compile(r"PLUS_OFFSET\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)")


@cache
def read(name: str, unit_offset: bool = False) -> str:
    """Return the text of a file such as "cuda/skinny.cu", with each file that it includes once.

    Neither run-time compiler is given an include path, and the text is what a digest covers.
    Without a `unit_offset`, `PLUS_OFFSET(w)` becomes `w`, so the offset is no part of that digest.
    """
    seen: set[Path] = set()
    if not unit_offset:
        return _PLUS_OFFSET.sub(r"\1", _expand(locations.KERNELS / name, seen))
    header = _OFFSET_HEADERS[name.partition("/")[0]]
    return "".join(_expand(locations.KERNELS / file, seen) for file in (header, name))


def _expand(path: Path, seen: set[Path]) -> str:
    if path in seen:
        return ""
    seen.add(path)
    text = path.read_text(encoding="ascii").replace("#pragma once\n", "\n")
    name = path.relative_to(locations.KERNELS).as_posix()

    def mark(line: int) -> str:
        """Makes Apple's compiler name this file in its errors."""
        return f'#line {line} "{name}"\n' if name.startswith("metal/") else ""

    def expand(match: re.Match[str]) -> str:
        # A mark inside a skipped #if does not count, so another follows its end.
        written = _expand(path.parent / match[1], seen) if match[1] else match[0]
        return written + mark(text.count("\n", 0, match.end()) + 1)

    return mark(1) + _DIRECTIVE.sub(expand, text)
