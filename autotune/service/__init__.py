"""Tunes for other programs and machines: the HTTP service, its clients, and Dask clusters."""

from importlib.util import find_spec

from autotune.errors import AutotuneError


def require_extra(extra: str, *libraries: str) -> None:
    """Raise an error that says what to install, if any of an extra's libraries is missing."""
    if missing := [name for name in libraries if find_spec(name) is None]:
        raise AutotuneError(
            f"this needs {' and '.join(missing)}: install mlx-autotune with the extra `{extra}`"
        )
