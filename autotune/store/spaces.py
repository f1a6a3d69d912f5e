"""Whether a config in a file still names a point of a family's space."""

import hashlib
from functools import cache, lru_cache

from autotune.errors import AutotuneError
from autotune.families import registry
from autotune.results import STOCK, Config


@cache
def fingerprint() -> str:
    """A digest of every family's name and space. An export records its writer's."""
    spaces = sorted(
        (backend, name, sorted(family.space.items()))
        for backend in registry.BACKENDS
        for name, family in registry.for_backend(backend).items()
    )
    return hashlib.sha256(repr(spaces).encode()).hexdigest()[:16]


@lru_cache(4096)
def why_unknown(config: Config, backend: str) -> str | None:
    """Why this release cannot run `config` on `backend`, or None."""
    try:
        registry.for_backend(backend)
        if config != STOCK:
            registry.resolve(config, backend)
    except AutotuneError as error:
        return str(error)
    return None
