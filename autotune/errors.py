"""Defines the errors and warnings that users are meant to read."""

import warnings


def warn(message: str) -> None:
    warnings.warn(f"mlx-autotune: {message}", RuntimeWarning, stacklevel=2)


class AutotuneError(ValueError):
    """A request that cannot be met. The message is one line and names the cause."""


class Fallback(Exception):
    """Says why a function or a step runs as it is. It is never raised to the user.

    Attributes:
        reason: The cause, in the user's words.
        lasting: Whether the next call is likely to fall back too.
    """

    def __init__(self, reason: str, lasting: bool = True) -> None:
        super().__init__(reason)
        self.reason, self.lasting = reason, lasting

    @classmethod
    def after(cls, what: str, error: Exception) -> "Fallback":
        """Name what failed, with the first line of the error."""
        line = next(iter(str(error).strip().splitlines()), "").rstrip(".")
        return cls(f"{what} ({type(error).__name__}{line and ': '}{line})")
