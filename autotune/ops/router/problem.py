"""The frozen value that says how a router picks its experts."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, ClassVar, Self

from autotune.errors import AutotuneError
from autotune.ops.formats import ITEM_BYTES
from autotune.ops.problem import Problem, Record, check_choice, check_size, octave

# What is done to the chosen gates: nothing, a division by their sum, or a softmax.
SCORINGS = ("plain", "normalized", "softmax")
# Up to here the launch sets the time, so one entry serves every step.
_LAUNCH_BOUND_TOKENS = 64


@dataclass(frozen=True, slots=True)
class Router(Problem):
    """Each token's `top_k` largest gates: their places, and their values as scores.

    Attributes:
        largest_first: Whether the model partitions the negated gates and takes the first. Of equal
            gates it then gets the lowest places, and otherwise the highest.
    """

    operation: ClassVar[str] = "router"
    size_field: ClassVar[str] = "tokens"

    tokens: int
    experts: int
    top_k: int
    dtype: str = "bfloat16"
    scoring: str = "plain"
    largest_first: bool = False

    def __post_init__(self) -> None:
        for name in ("tokens", "experts", "top_k"):
            check_size(name, getattr(self, name))
        check_choice("dtype", self.dtype, ITEM_BYTES)
        check_choice("scoring", self.scoring, SCORINGS)
        check_choice("largest_first flag", self.largest_first, (False, True))
        if self.top_k > self.experts:
            raise AutotuneError(f"top_k must be at most {self.experts}, not {self.top_k}")

    def to_record(self) -> Record:
        return {"op": self.op, **asdict(self)}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        given = {field.name: record[field.name] for field in fields(cls) if field.name in record}
        needed: Record = dict.fromkeys(("tokens", "experts", "top_k"))
        return cls(**needed | given)

    @property
    def size_range(self) -> tuple[int, int]:
        few = self.tokens <= _LAUNCH_BOUND_TOKENS
        return (1, _LAUNCH_BOUND_TOKENS) if few else octave(self.tokens)

    @property
    def key(self) -> str:
        return "/".join(map(str, self.compiled.to_record().values()))

    @property
    def shape(self) -> str:
        return f"{self.tokens}x{self.experts}"

    @property
    def kind(self) -> str:
        order = " largest-first" * self.largest_first
        return f"router top-{self.top_k} {self.dtype} {self.scoring}{order}"

    @property
    def region(self) -> str:
        return "elementwise"

    @property
    def flops(self) -> int:
        return self.tokens * self.experts

    @property
    def moved_bytes(self) -> int:
        item = ITEM_BYTES[self.dtype]
        return self.tokens * (self.experts * item + self.top_k * (4 + item))

    @property
    def weight_bytes(self) -> int:
        """It has no weights, and timing divides by this."""
        return 1
