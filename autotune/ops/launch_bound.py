"""What the problems of small elementwise launches have in common."""

from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, fields
from typing import Any, ClassVar, Self

from autotune.errors import AutotuneError
from autotune.ops.problem import Problem, Record, octave

# Up to here the launch sets the time, so one entry serves every step.
_FEW_TOKENS = 256


@dataclass(frozen=True, slots=True)
class LaunchBound(Problem):
    """Its fields are all JSON values. `tokens` is sequences times tokens in each."""

    size_field: ClassVar[str] = "tokens"

    tokens: int

    def to_record(self) -> Record:
        return {"op": self.op, **asdict(self)}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        own = fields(cls)
        if missing := [f.name for f in own if f.default is MISSING and f.name not in record]:
            raise AutotuneError(f"{missing[0]} is missing")
        return cls(**{f.name: record[f.name] for f in own if f.name in record})

    @property
    def size_range(self) -> tuple[int, int]:
        return (1, _FEW_TOKENS) if self.tokens <= _FEW_TOKENS else octave(self.tokens)

    @property
    def step_tokens(self) -> int:
        """Plain decoding needs the first range's entry, whichever size named it."""
        return self.size_range[0]

    @property
    def key(self) -> str:
        return "/".join(map(str, self.compiled.to_record().values()))

    @property
    def region(self) -> str:
        return "elementwise"
