"""Identifies the chip and the software that something was measured on."""

import os
import platform
import re
from dataclasses import dataclass, fields


@dataclass(frozen=True, slots=True)
class Device:
    """A kind of chip. `backend` is "metal", "cuda" or "cpu"; `cores` is 0 when unknown."""

    backend: str
    name: str
    architecture: str
    cores: int

    def __str__(self) -> str:
        cores = f", {self.cores} cores" if self.cores else ""
        return f"{self.name} ({self.architecture}{cores})"


@dataclass(frozen=True, slots=True)
class Environment:
    """The software that a timing depends on. A field that does not apply is empty."""

    mlx: str
    os: str = ""
    driver: str = ""
    tf32: str = ""
    nax: str = ""
    blas: str = ""

    def change_since(self, earlier: "Environment") -> str | None:
        """Describe the first difference from `earlier`, or return None if there is none."""
        for name in (entry.name for entry in fields(self)):
            before, after = getattr(earlier, name), getattr(self, name)
            if before != after:
                return f"{name} changed from {before or 'none'} to {after or 'none'}"
        return None


def operating_system() -> str:
    """Return the system's name and major version."""
    if platform.system() == "Darwin":
        return f"macOS {platform.mac_ver()[0].split('.')[0]}"
    return f"{platform.system()} {platform.release().split('.')[0]}"


def memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def tf32() -> str:
    """Return "on" if MLX may round float32 operands for its matrix units, and otherwise "off".

    Asking MLX would fix the setting for good, so this reads the variable as MLX's `atoi` will.
    """
    number = re.match(r"\s*[-+]?\d+", os.environ.get("MLX_ENABLE_TF32", "1"), re.ASCII)
    return "on" if number and int(number[0]) else "off"
