"""What the simulator reports."""

import re
from collections.abc import Iterable

LINE_MARK = re.compile(r'^#line (\d+) "([^"\n]+)"$', re.MULTILINE)


class SimulatorError(RuntimeError):
    """A fault in a kernel. `kind` is one of those listed in the package's docstring."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind

    def __str__(self) -> str:
        return ": ".join(self.args)


class SimulatorWarning(UserWarning):
    """Something that Metal leaves undefined and MLX's own kernels do anyway."""


def origin(source: str, line: int) -> str | None:
    """The "file:line" that a `#line` directive gives to a line of the generated source."""
    for distance, text in enumerate(reversed(source.split("\n")[: line - 1])):
        if mark := LINE_MARK.match(text):
            return f"{mark[2]}:{int(mark[1]) + distance}"
    return None


def quoting(message: str, source: str, lines: Iterable[int]) -> str:
    """The message, followed by those lines of the generated source."""
    text = source.split("\n")
    quoted = [
        f"  {origin(source, line) or f'line {line}'}: {text[line - 1].strip()}"
        for line in lines
        if 0 < line <= len(text)
    ]
    return "\n".join([message, *quoted])
