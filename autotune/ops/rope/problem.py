"""The frozen value that says which heads are rotated, and how."""

from dataclasses import dataclass
from typing import ClassVar

from autotune.errors import AutotuneError
from autotune.ops.formats import ITEM_BYTES
from autotune.ops.launch_bound import LaunchBound
from autotune.ops.problem import check_choice, check_epsilon, check_size

_SIZES = ("tokens", "heads", "kv_heads", "head_size", "dims")


@dataclass(frozen=True, slots=True)
class Rope(LaunchBound):
    """Two projections are split into heads, and each head is normed and then rotated.

    Attributes:
        dims: How many of a head's first elements are rotated.
        traditional: Whether a pair is two neighbours, and not one element from each half.
        norm: The epsilon of an RMSNorm over each head, or None.
    """

    operation: ClassVar[str] = "rope"

    heads: int
    kv_heads: int
    head_size: int
    dims: int
    dtype: str = "bfloat16"
    traditional: bool = False
    norm: float | None = None

    def __post_init__(self) -> None:
        for name in _SIZES:
            check_size(name, getattr(self, name))
        check_choice("dtype", self.dtype, ITEM_BYTES)
        check_choice("traditional flag", self.traditional, (False, True))
        check_epsilon(self.norm)
        if self.dims % 2 or self.dims > self.head_size:
            raise AutotuneError(f"dims must be even and at most {self.head_size}, not {self.dims}")

    @property
    def shape(self) -> str:
        return f"{self.tokens}x({self.heads}+{self.kv_heads})x{self.head_size}"

    @property
    def kind(self) -> str:
        words = ["rope", self.dtype, f"dims={self.dims}" * (self.dims < self.head_size)]
        words += ["traditional" * self.traditional, f"norm={self.norm:g}" if self.norm else ""]
        return " ".join(filter(None, words))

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
