"""Describes top-p, min-p and top-k over rows of log-probabilities."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Self

from autotune.errors import AutotuneError
from autotune.ops.fields import Size, SizeOrZero, such_that
from autotune.ops.formats import ITEM_BYTES, Dtype
from autotune.ops.problem import LaunchBound

Share = Annotated[float, such_that(lambda v: type(v) in (int, float) and 0 <= v <= 1, "0 to 1")]


@dataclass(frozen=True, slots=True)
class Sampling(LaunchBound):
    """Top-p, then min-p, then top-k. Each puts minus infinity in place of the tokens it drops.

    A filter whose setting is 0 is left out. Kernels take the settings as values, so one entry
    serves them all. It is tuned with the defaults, under which all three filters are at work.

    Attributes:
        tokens: The rows, from each of which one token will be drawn.
    """

    operation: ClassVar[str] = "sampling"

    vocabulary: Size
    dtype: Dtype = "bfloat16"
    top_p: Share = 0.95
    min_p: Share = 0.01
    top_k: SizeOrZero = 64

    def check(self) -> None:
        if not (self.top_p or self.top_k):
            raise AutotuneError("min-p needs no sort, so without top-p or top-k it is not tuned")
        if self.top_p == 1:
            raise AutotuneError("a top_p of 1 drops only what rounding hides, and is not tuned")

    @property
    def few_tokens(self) -> int:
        """The rows of mlx-lm's largest batch."""
        return 32

    @property
    def compiled(self) -> Self:
        return type(self)(self.size_range[1], self.vocabulary, self.dtype)

    @property
    def as_recorded(self) -> Self:
        return self.compiled.at(self.tokens)

    @property
    def key(self) -> str:
        return f"sampling/{self.size_range[1]}/{self.vocabulary}/{self.dtype}"

    @property
    def settings(self) -> tuple[float, float, int]:
        return self.top_p, self.min_p, self.top_k

    @property
    def kind(self) -> str:
        return f"sampling {self.dtype}"

    @property
    def flops(self) -> int:
        return 4 * self.tokens * self.vocabulary

    @property
    def moved_bytes(self) -> int:
        return 2 * self.tokens * self.vocabulary * ITEM_BYTES[self.dtype]

    @property
    def weight_bytes(self) -> int:
        """It has no weights. Its rows have just been written, and are in the cache."""
        return 1
