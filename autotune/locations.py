"""Where shipped files and the user's files live."""

import os
from pathlib import Path

import platformdirs

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries kernels/ and db/ inside the package; a checkout has them beside it.
_SHIPPED = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parent

KERNELS = _SHIPPED / "kernels"
DB = _SHIPPED / "db"


def default_database() -> Path:
    return platformdirs.user_data_path("mlx-autotune") / "tuning.db"


def database() -> str:
    """The user's database: a file path, or a URL for a shared store."""
    return os.environ.get("MLX_AUTOTUNE_DB") or str(default_database())


def cache() -> Path:
    """The folder for files that can be made again, such as compiled kernels."""
    named = os.environ.get("MLX_AUTOTUNE_CACHE")
    return Path(named).expanduser() if named else platformdirs.user_cache_path("mlx-autotune")
