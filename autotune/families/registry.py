"""Finds the families, and tells whether a stored config still names one."""

import pkgutil
from functools import cache
from importlib import import_module
from operator import attrgetter

from autotune.backends.backend import Backend
from autotune.errors import AutotuneError
from autotune.families import legality
from autotune.families.family import Family
from autotune.ops.problem import Problem
from autotune.results import Config

BACKENDS = ("metal", "cuda", "cpu")
_PACKAGE = "autotune.families."


@cache
def for_backend(backend: str) -> dict[str, Family]:
    """Return a back end's own kernels and then the rewrites, by name."""
    if backend not in BACKENDS:
        raise AutotuneError(f"unknown back end {backend!r}; choose from {', '.join(BACKENDS)}")
    folders = ("rewrites",) if backend == "cpu" else (backend, "rewrites")
    return {family.name: family for folder in folders for family in _families(_PACKAGE + folder)}


def serving(backend: str, operation: str) -> dict[str, Family]:
    return {name: f for name, f in for_backend(backend).items() if f.operation == operation}


def register(backend: str, family: Family) -> None:
    """Add a family from outside the package."""
    for_backend(backend)[family.name] = family


def _families(package: str) -> list[Family]:
    """Return every `Family` that a module of this package defines, in order of name."""
    entries = pkgutil.iter_modules(import_module(package).__path__)
    modules = (import_module(f"{package}.{entry.name}") for entry in entries)
    found = (item for module in modules for item in vars(module).values())
    return sorted((item for item in found if isinstance(item, Family)), key=attrgetter("name"))


def resolve(config: Config, backend: str) -> Family:
    """Return a config's family, after checking that every parameter lies in its space."""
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


def why_illegal(config: Config, problem: Problem, backend: Backend) -> str | None:
    """Say why a config from a database or a file cannot run the problem here, or return None."""
    try:
        family = resolve(config, backend.name)
    except AutotuneError as error:
        return str(error)
    return legality.why_illegal(family, problem, config.params, backend)
