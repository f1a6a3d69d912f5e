"""Names the dtypes and packed weight formats that are tuned."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

import mlx.core as mx

from autotune.ops.fields import Spread, check_choice, one_of

ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
DTYPES: dict[str, mx.Dtype] = {name: getattr(mx, name) for name in ITEM_BYTES}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# For each of MLX's modes: its bit widths and its group sizes, defaults first.
FORMATS = {
    "affine": ((4, 1, 2, 3, 5, 6, 8), (64, 32, 128)),
    "mxfp4": ((4,), (32,)),
    "nvfp4": ((4,), (16,)),
    "mxfp8": ((8,), (32,)),
}


@dataclass(frozen=True, slots=True)
class Quantization:
    """A packed weight format, named as `mx.quantize` names it."""

    bits: int = 4
    group_size: int = 64
    mode: str = "affine"

    def __post_init__(self) -> None:
        check_choice("quantization mode", self.mode, FORMATS)
        widths, groups = FORMATS[self.mode]
        check_choice(f"{self.mode} bit width", self.bits, sorted(widths))
        check_choice(f"{self.mode} group size", self.group_size, sorted(groups))

    @classmethod
    def of(cls, bits: int | None, group_size: int | None, mode: str = "affine") -> Self:
        """The format with MLX's defaults for the mode in place of None."""
        check_choice("quantization mode", mode, FORMATS)
        widths, groups = FORMATS[mode]
        return cls(
            widths[0] if bits is None else bits,
            groups[0] if group_size is None else group_size,
            mode,
        )

    @property
    def affine(self) -> bool:
        return self.mode == "affine"

    @property
    def keywords(self) -> dict[str, Any]:
        """The keywords that name this format to MLX."""
        return {"bits": self.bits, "group_size": self.group_size, "mode": self.mode}

    def __str__(self) -> str:
        return f"q{self.bits}/g{self.group_size}" if self.affine else self.mode


def promoted(deciding: Sequence[Any], following: Sequence[Any] = ()) -> list[Any]:
    """Cast the float arrays of a call to the dtype in which MLX would compute it.

    That is the common dtype of the `deciding` ones. A `following` one is cast only if it widens.
    Anything else is given back as it is.
    """

    def is_float(array: Any) -> bool:
        return isinstance(array, mx.array) and array.dtype in DTYPE_NAMES

    dtypes = {array.dtype for array in deciding if is_float(array)}
    # Any two of the three promote to float32, which is also the only one that another widens to.
    if len(dtypes) < 2 and mx.float32 not in dtypes:
        return [*deciding, *following]
    wide = mx.float32
    return [
        a.astype(wide) if is_float(a) and a.dtype != wide else a for a in (*deciding, *following)
    ]


def _packing_to_record(packing: Quantization | None) -> dict[str, Any]:
    return packing.keywords if packing else {"bits": None, "group_size": None, "mode": None}


def packing_from_record(record: Mapping[str, Any]) -> Quantization | None:
    bits, group_size, mode = (record.get(name) for name in ("bits", "group_size", "mode"))
    if bits is None and group_size is None and mode is None:
        return None
    return Quantization.of(bits, group_size, "affine" if mode is None else mode)


Dtype = Annotated[str, one_of(*ITEM_BYTES)]
Packing = Annotated[Quantization | None, Spread(_packing_to_record, packing_from_record)]
