"""What the simulator reports."""

from collections.abc import Iterable


class SimulatorError(RuntimeError):
    """A fault in a kernel. `kind` is one of those listed in the package's docstring."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind

    def __str__(self) -> str:
        return ": ".join(self.args)


class SimulatorWarning(UserWarning):
    """Something that Metal leaves undefined and MLX's own kernels do anyway."""


def quoting(message: str, source: str, lines: Iterable[int]) -> str:
    """The message, followed by those lines of the generated source."""
    text = source.split("\n")
    quoted = [f"  line {line}: {text[line - 1].strip()}" for line in lines if 0 < line <= len(text)]
    return "\n".join([message, *quoted])
