"""Describes attention that also rotates a step's rows and appends them to the cache."""

from dataclasses import dataclass, fields, replace
from typing import Annotated, ClassVar

from autotune.errors import AutotuneError
from autotune.ops.attention.problem import Attention
from autotune.ops.fields import OMIT_DEFAULT, EpsilonOrNone, Flag, SizeOrZero, such_that
from autotune.ops.norm import UnitOffset, check_norm, norm_text
from autotune.ops.problem import words
from autotune.ops.rope.problem import Rope, check_dims

# Each step copies the page, and each full page costs two launches a layer.
PAGE_ROWS = 64
_ROTATION = ("dims", "traditional", "norm", "gain")
_check_gain = such_that(
    lambda v: type(v) in (int, float) and 0.25 <= v <= 4, "a number from 0.25 to 4"
)


@dataclass(frozen=True, slots=True)
class Append(Attention):
    """Bounded attention over a cache whose latest slots lie in a page, which gains `rows` more.

    Attributes:
        dims: How many of the first elements of each new query and key are rotated; 0 for none.
        traditional: Whether a pair is two neighbours, and not one element from each half.
        norm: The epsilon of an RMSNorm over each of those heads, which comes first, or None.
        gain: What multiplies the rotated elements, as YaRN's scaling does.
        unit_offset: Whether the norm scales by `1 + weight`.
        value_norm: The epsilon of an RMSNorm with no weight over each new value, or None.
    """

    operation: ClassVar[str] = "append"
    recorded_last: ClassVar = ("quantization", *_ROTATION, "unit_offset", "value_norm")

    bounded: Flag = True
    dims: SizeOrZero = 0
    traditional: Flag = False
    norm: EpsilonOrNone = None
    gain: Annotated[float, _check_gain] = 1.0
    unit_offset: UnitOffset = False
    value_norm: Annotated[EpsilonOrNone, OMIT_DEFAULT] = None

    def check(self) -> None:
        Attention.check(self)
        if self.quantization or self.mask or not self.bounded:
            raise AutotuneError("append is bounded, and takes no mask and no quantized cache")
        check_dims(self.dims, self.head_size)
        check_norm(self)
        object.__setattr__(self, "gain", float(self.gain))
        if not self.dims and (self.traditional or self.norm or self.gain != 1):
            raise AutotuneError("traditional, norm and gain belong to a rotation, which needs dims")

    @property
    def attention(self) -> Attention:
        """The attention that is left to do once the cache holds the new rows."""
        return Attention(**{field.name: getattr(self, field.name) for field in fields(Attention)})

    @property
    def rope(self) -> Rope:
        """The rotation of the new rows, if there are `dims`."""
        sizes = self.step_tokens, self.heads, self.kv_heads, self.head_size, self.dims
        return Rope(*sizes, self.dtype, self.traditional, self.norm, self.unit_offset)

    @property
    def key(self) -> str:
        rotation = "/".join(str(getattr(self, name)) for name in _ROTATION)
        offset = self.unit_offset and "unit_offset:True"
        values = self.value_norm and f"value_norm:{self.value_norm!r}"
        return f"append {super(Append, self).key} {words(rotation, offset, values, between='/')}"

    @property
    def features(self) -> frozenset[str]:
        return super(Append, self).features | ({"value_norm"} if self.value_norm else set())

    @property
    def kind(self) -> str:
        return words(
            replace(self.attention, bounded=False).kind,
            "append",
            norm_text(self),
            self.dims and "rope",
            0 < self.dims < self.head_size and f"dims={self.dims}",
            "traditional" * self.traditional,
            self.gain != 1 and f"gain={self.gain:g}",
            self.value_norm and f"value-norm={self.value_norm:g}",
        )
