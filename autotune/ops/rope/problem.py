"""The frozen value that says which heads are rotated, and how."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, ClassVar, Self

from autotune.errors import AutotuneError
from autotune.ops.formats import ITEM_BYTES
from autotune.ops.problem import Problem, Record, check_choice, check_epsilon, check_size, octave

# Up to here the launch sets the time, so one entry serves every step.
_LAUNCH_BOUND_TOKENS = 256
_SIZES = ("tokens", "heads", "kv_heads", "head_size", "dims")


@dataclass(frozen=True, slots=True)
class Rope(Problem):
    """Two projections are split into heads, and each head is normed and then rotated.

    Attributes:
        tokens: Sequences times tokens in each.
        dims: How many of a head's first elements are rotated.
        traditional: Whether a pair is two neighbours, and not one element from each half.
        norm: The epsilon of an RMSNorm over each head, or None.
    """

    operation: ClassVar[str] = "rope"
    size_field: ClassVar[str] = "tokens"

    tokens: int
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

    def to_record(self) -> Record:
        return {"op": self.op, **asdict(self)}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        given = {field.name: record[field.name] for field in fields(cls) if field.name in record}
        if missing := [name for name in _SIZES if name not in given]:
            raise AutotuneError(f"{missing[0]} is missing")
        return cls(**given)

    @property
    def size_range(self) -> tuple[int, int]:
        few = self.tokens <= _LAUNCH_BOUND_TOKENS
        return (1, _LAUNCH_BOUND_TOKENS) if few else octave(self.tokens)

    @property
    def step_tokens(self) -> int:
        """Plain decoding needs the first range's entry, whichever size named it."""
        return self.size_range[0]

    @property
    def key(self) -> str:
        return "/".join(map(str, self.compiled.to_record().values()))

    @property
    def shape(self) -> str:
        return f"{self.tokens}x({self.heads}+{self.kv_heads})x{self.head_size}"

    @property
    def kind(self) -> str:
        words = ["rope", self.dtype, f"dims={self.dims}" * (self.dims < self.head_size)]
        words += ["traditional" * self.traditional, f"norm={self.norm:g}" if self.norm else ""]
        return " ".join(filter(None, words))

    @property
    def region(self) -> str:
        return "elementwise"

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
