"""The frozen description of attention that rotates and appends a step's rows."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

from autotune.errors import AutotuneError
from autotune.ops.attention.problem import Attention
from autotune.ops.problem import Record, check_choice, check_epsilon, check_size

# Each step copies the page, and each full page costs two launches a layer.
PAGE_ROWS = 64
_ROTATION = ("dims", "traditional", "norm", "gain")


@dataclass(frozen=True, slots=True)
class Append(Attention):
    """Bounded attention over a cache whose latest slots lie in a page, which gains `rows` more.

    Attributes:
        dims: How many of the first elements of each new query and key are rotated; 0 for none.
        traditional: Whether a pair is two neighbours, and not one element from each half.
        norm: The epsilon of an RMSNorm over each of those heads, which comes first, or None.
        gain: What multiplies the rotated elements, as YaRN's scaling does.
    """

    operation: ClassVar[str] = "append"

    bounded: bool = True
    dims: int = 0
    traditional: bool = False
    norm: float | None = None
    gain: float = 1.0

    def __post_init__(self) -> None:
        Attention.__post_init__(self)
        if self.quantization or self.mask or not self.bounded:
            raise AutotuneError("append is bounded, and takes no mask and no quantized cache")
        if self.dims != 0 or type(self.dims) is not int:
            check_size("dims", self.dims)
        if self.dims % 2 or self.dims > self.head_size:
            raise AutotuneError(f"dims must be even and at most {self.head_size}, not {self.dims}")
        check_choice("traditional flag", self.traditional, (False, True))
        check_epsilon(self.norm)
        if type(self.gain) not in (int, float) or not 0.25 <= self.gain <= 4:
            raise AutotuneError(f"gain must be a number from 0.25 to 4, not {self.gain!r:.80}")
        object.__setattr__(self, "gain", float(self.gain))
        if not self.dims and (self.traditional or self.norm or self.gain != 1):
            raise AutotuneError("traditional, norm and gain belong to a rotation, which needs dims")

    def to_record(self) -> Record:
        return Attention.to_record(self) | {name: getattr(self, name) for name in _ROTATION}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        rotation = {name: record[name] for name in _ROTATION if name in record}
        return cls.of(Attention.from_record({"bounded": True, **record}), **rotation)

    @classmethod
    def of(cls, attention: Attention, **rotation: Any) -> Self:
        return cls(**_attention_fields(attention), **rotation)

    @property
    def attention(self) -> Attention:
        """What is left once the cache holds the new rows."""
        return Attention(**_attention_fields(self))

    @property
    def key(self) -> str:
        return (
            f"append {super(Append, self).key} {'/'.join(str(getattr(self, n)) for n in _ROTATION)}"
        )

    @property
    def kind(self) -> str:
        present = {
            replace(self.attention, bounded=False).kind: True,
            "append": True,
            f"norm={self.norm or 0:g}": self.norm,
            "rope": self.dims,
            f"dims={self.dims}": 0 < self.dims < self.head_size,
            "traditional": self.traditional,
            f"gain={self.gain:g}": self.gain != 1,
        }
        return " ".join(word for word, holds in present.items() if holds)


def _attention_fields(problem: Attention) -> dict[str, Any]:
    return {field.name: getattr(problem, field.name) for field in fields(Attention)}
