"""Finds the families, and tells whether a stored config still names one."""

import hashlib
import inspect
import pkgutil
from functools import cache
from importlib import import_module
from pathlib import Path

from autotune.backends import sources
from autotune.errors import AutotuneError
from autotune.families.family import Family
from autotune.problem import Config

BACKENDS = ("metal", "cuda", "cpu")


@cache
def for_backend(backend: str) -> dict[str, Family]:
    """A back end's own kernels and then the rewrites, by name."""
    if backend not in BACKENDS:
        raise AutotuneError(f"unknown back end {backend!r}; choose from {', '.join(BACKENDS)}")
    found = {}
    for folder in ("rewrites",) if backend == "cpu" else (backend, "rewrites"):
        package = import_module(f"autotune.families.{folder}")
        for entry in pkgutil.iter_modules(package.__path__):
            module = import_module(f"{package.__name__}.{entry.name}")
            if hasattr(module, "FAMILY"):
                found[module.FAMILY.name] = module.FAMILY
    return found


def resolve(config: Config, backend: str) -> Family:
    """The family of `config`, once every parameter is known to lie in that family's space."""
    family = for_backend(backend).get(config.family)
    if family is None:
        raise AutotuneError(f"the {backend} back end has no family {config.family!r}")
    params = config.params
    if params.keys() != family.space.keys():
        expected = ", ".join(family.space) or "none"
        raise AutotuneError(f"the parameters of {family.name} are: {expected}")
    for name, value in params.items():
        if type(value) is not int or value not in family.space[name]:
            raise AutotuneError(f"{name}={value!r} is outside the space of {family.name}")
    return family


@cache
def digest(family: Family) -> str:
    """A fingerprint of the family's module and kernel source."""
    module = Path(inspect.getfile(family.plan)).read_text(encoding="utf-8")
    texts = [module, *map(sources.read, family.sources), family.borrowed_text()]
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]
