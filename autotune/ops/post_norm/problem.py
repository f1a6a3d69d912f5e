"""Describes an RMSNorm whose result is added to a residual."""

from dataclasses import dataclass
from typing import ClassVar

from autotune.ops.fields import Epsilon, Size
from autotune.ops.formats import ITEM_BYTES, Dtype
from autotune.ops.norm import UnitOffset, norm_text
from autotune.ops.problem import LaunchBound


@dataclass(frozen=True, slots=True)
class PostNorm(LaunchBound):
    """`residual + rms_norm(x, weight, norm)`, for rows of `width` elements.

    Attributes:
        unit_offset: Whether the norm scales by `1 + weight`.
    """

    operation: ClassVar[str] = "post_norm"

    width: Size
    norm: Epsilon
    dtype: Dtype = "bfloat16"
    unit_offset: UnitOffset = False

    @property
    def kind(self) -> str:
        return f"post-norm {self.dtype} {norm_text(self)} residual"

    @property
    def flops(self) -> int:
        return 5 * self.tokens * self.width

    @property
    def moved_bytes(self) -> int:
        return (3 * self.tokens + 1) * self.weight_bytes

    @property
    def weight_bytes(self) -> int:
        return self.width * ITEM_BYTES[self.dtype]
