"""Kernel source files, read from kernels/ with their quoted includes written out."""

import re
from functools import cache
from pathlib import Path

from autotune import locations

_INCLUDE = re.compile(r'^#include "([^"]+)"\n', re.MULTILINE)


@cache
def read(name: str) -> str:
    """The text of `name`, such as "cuda/skinny.cu", holding each file that it includes once.

    Neither run-time compiler is given an include path, and the text is what a digest covers.
    """
    return _expand(locations.KERNELS / name, set())


def _expand(path: Path, seen: set[Path]) -> str:
    if path in seen:
        return ""
    seen.add(path)
    text = path.read_text(encoding="ascii").replace("#pragma once\n", "")
    return _INCLUDE.sub(lambda match: _expand(path.parent / match[1], seen), text)
