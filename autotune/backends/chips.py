"""Tells Apple chips apart, as MLX does when it picks a kernel."""

import re
from dataclasses import dataclass

from autotune.backends.device import Device, Environment
from autotune.errors import AutotuneError

# Pro and Max share a class, so MLX routes them alike.
_CLASSES = {"": "g", " Pro": "s", " Max": "s", " Ultra": "d"}
_GENERATIONS = {"M1": 13, "M2": 14, "M3": 15, "M4": 16, "M5": 17}
_ARCHITECTURES = {
    series + size: f"applegpu_g{generation}{letter}"
    for series, generation in _GENERATIONS.items()
    for size, letter in _CLASSES.items()
    if series + size != "M4 Ultra"
}
_ARCHITECTURE = re.compile(r"applegpu_g[0-9]{2}[a-z]|air64_v[0-9]{2}")


@dataclass(frozen=True, slots=True)
class Chip:
    """An Apple chip, with the settings that change which kernels MLX picks on it.

    Attributes:
        generation: 13 for M1 to 17 for M5. A virtual Mac's "air64_v27" reads as 2.
        size_class: "p" phone, "g" base, "s" or "c" Pro and Max, "d" Ultra, or unknown.
        nax: Whether MLX can use the matrix units that came with M5.
        tf32: Whether float32 products may use them too, at reduced precision.
    """

    name: str
    architecture: str
    generation: int
    size_class: str
    nax: bool
    tf32: bool = True

    def uses_nax(self, dtype: str) -> bool:
        return self.nax and (dtype != "float32" or self.tf32)


def named(text: str) -> Chip:
    """Look up a chip by a name such as "M2 Pro", or an architecture such as "applegpu_g14s".

    It has MLX's default settings, and NAX if it is an M5 or later.
    """
    name = architecture = text.strip().lower()
    if not _ARCHITECTURE.fullmatch(architecture):
        names = {_squeezed(known): known for known in _ARCHITECTURES}
        if _squeezed(text) not in names:
            raise AutotuneError(
                f"unknown chip {text!r}; choose from {', '.join(_ARCHITECTURES)}, "
                "or give an architecture such as applegpu_g16s"
            )
        known = names[_squeezed(text)]
        name, architecture = f"Apple {known}", _ARCHITECTURES[known]
    generation, size_class = _parse(architecture)
    nax = generation >= (18 if size_class == "p" else 17)
    return Chip(name, architecture, generation, size_class, nax)


def of_device(device: Device, environment: Environment) -> Chip:
    """Return a Metal device's chip. NAX depends on the MLX wheel, so the environment decides it."""
    return Chip(
        device.name,
        device.architecture,
        *_parse(device.architecture),
        nax=environment.nax == "on",
        tf32=environment.tf32 != "off",
    )


def _squeezed(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower()).removeprefix("apple")


def _parse(architecture: str) -> tuple[int, str]:
    """Read the generation and class as MLX does: two digits, or 0 for a non-digit, and a letter."""
    return int(re.sub("[^0-9]", "0", architecture[-3:-1]) or 0), architecture[-1:]
