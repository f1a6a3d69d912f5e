"""Describes which heads of queries and keys are rotated, and how."""

from dataclasses import dataclass
from typing import ClassVar

from autotune.errors import AutotuneError
from autotune.ops.fields import EpsilonOrNone, Flag, Size
from autotune.ops.formats import ITEM_BYTES, Dtype
from autotune.ops.norm import UnitOffset, check_norm, norm_text
from autotune.ops.problem import LaunchBound, words


def check_dims(dims: int, head_size: int) -> None:
    if dims % 2 or dims > head_size:
        raise AutotuneError(f"dims must be even and at most {head_size}, not {dims}")


@dataclass(frozen=True, slots=True)
class Rope(LaunchBound):
    """Two projections are split into heads, and each head is normed and then rotated.

    Attributes:
        dims: How many of a head's first elements are rotated.
        traditional: Whether a pair is two neighbours, and not one element from each half.
        norm: The epsilon of an RMSNorm over each head, or None.
        unit_offset: Whether that norm scales by `1 + weight`.
    """

    operation: ClassVar[str] = "rope"

    heads: Size
    kv_heads: Size
    head_size: Size
    dims: Size
    dtype: Dtype = "bfloat16"
    traditional: Flag = False
    norm: EpsilonOrNone = None
    unit_offset: UnitOffset = False

    def check(self) -> None:
        check_dims(self.dims, self.head_size)
        check_norm(self)

    @property
    def shape(self) -> str:
        return f"{self.tokens}x({self.heads}+{self.kv_heads})x{self.head_size}"

    @property
    def kind(self) -> str:
        dims = self.dims < self.head_size and f"dims={self.dims}"
        return words("rope", self.dtype, dims, "traditional" * self.traditional, norm_text(self))

    @property
    def flops(self) -> int:
        return 3 * self.tokens * (self.heads + self.kv_heads) * self.dims

    @property
    def moved_bytes(self) -> int:
        count = self.tokens * (self.heads + self.kv_heads) * self.head_size
        return 2 * count * ITEM_BYTES[self.dtype]

    @property
    def weight_bytes(self) -> int:
        """The frequencies."""
        return 2 * self.dims
