"""Frozen values: the chip and the software that something was measured on."""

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
        """The first difference from `earlier` in words, or None when there is none."""
        for name in (entry.name for entry in fields(self)):
            before, after = getattr(earlier, name), getattr(self, name)
            if before != after:
                return f"{name} changed from {before or 'none'} to {after or 'none'}"
        return None
