"""Finds the shipped files and the user's files."""

import os
import re
from collections.abc import Callable
from pathlib import Path

import platformdirs

from autotune.errors import AutotuneError

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries kernels/ and db/ inside the package; a checkout has them beside it.
_SHIPPED = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parent

KERNELS = _SHIPPED / "kernels"
DB = _SHIPPED / "db"

# pathlib turns the two slashes into one, and that must not become a folder named for a password.
_URL = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.-]+://|postgres(ql)?:/)")
# Both reach as far as a badly escaped password could.
_BEFORE_HOST = re.compile(r":/[^:]*:(.*)@", re.DOTALL)
_IN_QUERY = re.compile(r"password=(.*)", re.DOTALL | re.IGNORECASE)


def expand(path: str | Path) -> Path:
    """Put a home folder in place of its `~`."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise AutotuneError(f"{path} starts with a home folder that does not exist") from None


def default_database() -> Path:
    return _own_folder(platformdirs.user_data_path, "MLX_AUTOTUNE_DB") / "tuning.db"


def database() -> str:
    """Name the user's database: a file path, or a URL for a shared store."""
    named = os.environ.get("MLX_AUTOTUNE_DB") or str(default_database())
    return str(expand(named)) if named.startswith("~") else named


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def printable(text: str) -> str:
    """Hide any password in a database's name."""
    if not is_url(text):
        return text
    matches = (_BEFORE_HOST.search(text), _IN_QUERY.search(text))
    shown, position = "", 0
    for start, end in sorted(match.span(1) for match in matches if match):
        if start >= position:
            shown += f"{text[position:start]}***"
        position = max(position, end)
    return shown + text[position:]


def cache() -> Path:
    """Find the folder for files that can be made again, such as compiled kernels."""
    named = os.environ.get("MLX_AUTOTUNE_CACHE")
    return (
        expand(named) if named else _own_folder(platformdirs.user_cache_path, "MLX_AUTOTUNE_CACHE")
    )


def _own_folder(find: Callable[[str], Path], variable: str) -> Path:
    try:
        return expand(find("mlx-autotune"))
    except (AutotuneError, RuntimeError, KeyError):
        raise AutotuneError(f"this user has no home folder; set HOME or {variable}") from None
