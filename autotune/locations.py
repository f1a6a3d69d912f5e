"""Where shipped files and the user's files live."""

import os
from collections.abc import Callable
from pathlib import Path

import platformdirs

from autotune.errors import AutotuneError

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries kernels/ and db/ inside the package; a checkout has them beside it.
_SHIPPED = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parent

KERNELS = _SHIPPED / "kernels"
DB = _SHIPPED / "db"


def expand(path: str | Path) -> Path:
    """The path with a home folder in place of its `~`."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise AutotuneError(f"{path} starts with a home folder that does not exist") from None


def default_database() -> Path:
    return _own_folder(platformdirs.user_data_path, "MLX_AUTOTUNE_DB") / "tuning.db"


def database() -> str:
    """The user's database: a file path, or a URL for a shared store."""
    named = os.environ.get("MLX_AUTOTUNE_DB") or str(default_database())
    return str(expand(named)) if named.startswith("~") else named


def cache() -> Path:
    """The folder for files that can be made again, such as compiled kernels."""
    named = os.environ.get("MLX_AUTOTUNE_CACHE")
    return (
        expand(named) if named else _own_folder(platformdirs.user_cache_path, "MLX_AUTOTUNE_CACHE")
    )


def _own_folder(find: Callable[[str], Path], variable: str) -> Path:
    try:
        return expand(find("mlx-autotune"))
    except (AutotuneError, RuntimeError, KeyError):
        raise AutotuneError(f"this user has no home folder; set HOME or {variable}") from None
