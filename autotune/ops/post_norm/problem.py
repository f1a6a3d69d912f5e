"""The frozen value that says which rows are normed and added."""

from dataclasses import dataclass
from typing import ClassVar

from autotune.ops.formats import ITEM_BYTES
from autotune.ops.launch_bound import LaunchBound
from autotune.ops.problem import check_choice, check_epsilon, check_size


@dataclass(frozen=True, slots=True)
class PostNorm(LaunchBound):
    """`residual + rms_norm(x, weight, norm)`, for rows of `width` elements."""

    operation: ClassVar[str] = "post_norm"

    width: int
    norm: float
    dtype: str = "bfloat16"

    def __post_init__(self) -> None:
        check_size("tokens", self.tokens)
        check_size("width", self.width)
        check_choice("dtype", self.dtype, ITEM_BYTES)
        check_epsilon(self.norm or 0.0)

    @property
    def shape(self) -> str:
        return f"{self.tokens}x{self.width}"

    @property
    def kind(self) -> str:
        return f"post-norm {self.dtype} norm={self.norm:g} residual"

    @property
    def flops(self) -> int:
        return 5 * self.tokens * self.width

    @property
    def moved_bytes(self) -> int:
        return (3 * self.tokens + 1) * self.weight_bytes

    @property
    def weight_bytes(self) -> int:
        return self.width * ITEM_BYTES[self.dtype]
