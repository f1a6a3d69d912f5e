"""Why a step is left to the model's own code."""

TRANSFORMED = "it ran inside mx.compile, mx.grad or mx.vmap, or MLX cannot compile here"


class Refusal(Exception):
    """The reason, in the user's words. It is never raised to the user: the step runs as before.

    Attributes:
        lasting: Whether the next step is likely to be refused too.
    """

    def __init__(self, reason: str, lasting: bool = True) -> None:
        super().__init__(reason)
        self.reason, self.lasting = reason, lasting


class Unpaged(Refusal):
    """The step must write to the cache's own buffers, and is traced again to do so."""

    def __init__(self) -> None:
        super().__init__("no winner appends to its cache")


def first_line(error: Exception) -> str:
    line = next(iter(str(error).strip().splitlines()), "").rstrip(".")
    return f"{type(error).__name__}: {line}" if line else type(error).__name__
