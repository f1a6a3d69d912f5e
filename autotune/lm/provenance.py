"""Tells a known library's code, as it was installed, from the user's.

A replay runs no Python. That is safe only for code whose sole effect is the graph that it builds.
"""

import hashlib
import sys
from base64 import urlsafe_b64encode
from collections.abc import Iterator
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType

from autotune.compiler import capture
from autotune.errors import Fallback
from autotune.lm.frontends import FRONT_ENDS
from autotune.patching.patcher import bracket

LIBRARIES = ("mlx", *(front.package for front in FRONT_ENDS))
WOULD_SKIP = "which is not a known library's code as installed, and which a replay would skip"
# Homebrew's `sysconfig` names this folder through a link, and so not as tracebacks do.
_STANDARD = (str(Path(hashlib.__file__).parent), "<frozen ")


def users_code(name: str) -> Fallback:
    return Fallback(f"it runs {name}, {WOULD_SKIP}")


def is_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in LIBRARIES


def is_installed(frame: FrameType) -> bool:
    """Say whether a frame runs a known library's function, exactly as its package shipped it."""
    code, module = frame.f_code, str(frame.f_globals.get("__name__"))
    if code.co_filename == "<string>":
        # Python writes the constructors of dataclasses and named tuples itself.
        generated = code.co_qualname.endswith("__init__") and "__create_fn__" in code.co_qualname
        return (generated and is_library(module)) or module.startswith("namedtuple_")
    return code in _shipped(code.co_filename)


def is_beside_the_step(frame: FrameType) -> bool:
    """Say whether this code runs for an import, for a signal, or as a helper of our own code."""
    helper = True
    for each in _stack(frame):
        code = each.f_code
        if code.co_filename.startswith("<frozen importlib") or _handles_a_signal(each):
            return True
        if helper and capture.is_ours(code):
            return True
        helper = helper and _is_plumbing(each)
    return False


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    """List a frame and its callers, as far as the work that is observed."""
    while frame is not None and frame.f_code is not bracket.__code__:
        yield frame
        frame = frame.f_back


def _handles_a_signal(frame: FrameType) -> bool:
    """Python calls a signal's handler in the midst of any code, with that code's frame."""
    return any(value is frame.f_back for value in frame.f_locals.values())


def _is_plumbing(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    standard = package in sys.stdlib_module_names and frame.f_code.co_filename.startswith(_STANDARD)
    # A mock is the one hook that the standard library makes.
    return (standard and package != "unittest") or package == "numpy"


@cache
def _shipped(file: str) -> frozenset[CodeType]:
    """Give the functions in a file, if its package's record of installed files has its hash."""
    path = Path(file)
    for package in (folder for folder in path.parents if folder.name in LIBRARIES):
        try:
            digest = urlsafe_b64encode(hashlib.sha256(path.read_bytes()).digest()).rstrip(b"=")
            line = f"{path.relative_to(package.parent).as_posix()},sha256={digest.decode()},"
            if line in _record(package):
                return frozenset(_nested(SourceFileLoader("", file).get_code("")))
        except (OSError, ImportError):
            continue
    return frozenset()


@cache
def _record(package: Path) -> str:
    records = package.parent.glob(f"{package.name}-*.dist-info/RECORD")
    return "".join(record.read_text(encoding="utf-8") for record in records)


def _nested(code: object) -> Iterator[CodeType]:
    if isinstance(code, CodeType):
        yield code
        for constant in code.co_consts:
            yield from _nested(constant)
