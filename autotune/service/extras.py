"""The one line that a missing optional library gets."""

from importlib.util import find_spec

from autotune.errors import AutotuneError

_LIBRARIES = {"service": ("fastapi", "uvicorn"), "cluster": ("distributed",)}


def require(extra: str) -> None:
    if missing := [name for name in _LIBRARIES[extra] if find_spec(name) is None]:
        raise AutotuneError(
            f"this needs {' and '.join(missing)}: install mlx-autotune with the extra `{extra}`"
        )
