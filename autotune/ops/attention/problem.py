"""The frozen description of one decode attention, with its text and JSON forms."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import inf, log2
from typing import Any, ClassVar, Self

from autotune.errors import AutotuneError
from autotune.ops import fields
from autotune.ops.formats import ITEM_BYTES, Quantization, packing_from_record, packing_to_record
from autotune.ops.problem import Problem, Record, check_choice, check_size

MASKS = (None, "boolean", "additive")
MOST_ROWS = 16
# Positions, with a window on either side, are 32-bit in the kernels.
MOST_KEYS = 2**28
_FIRST_RANGE = 1024
_ROW_RANGES = ((1, 1), (2, 4), (5, 8), (9, MOST_ROWS))
_NEEDED = ("heads", "kv_heads", "head_size", "keys")
_EXAMPLE = "attention:heads=32,kv_heads=8,head_size=128,keys=32000,rows=4"


def key_range(keys: int) -> tuple[int, int]:
    """The numbers of keys that share a kernel with this one. Each range ends at a power of four."""
    return (1, _FIRST_RANGE) if keys <= _FIRST_RANGE else _two_octaves(keys)


def _two_octaves(size: int) -> tuple[int, int]:
    top = 4 ** (((size - 1).bit_length() + 1) // 2)
    return top // 4 + 1, top


@dataclass(frozen=True, slots=True)
class Attention(Problem):
    """`rows` queries for each of `heads` heads, against `keys` keys for each of `kv_heads`.

    Attributes:
        value_size: The size of a value; 0 stands for `head_size`.
        quantization: The format of a quantized cache.
        causal: Whether a row sees no key after its own. The last row belongs to the last key.
        window: A row sees only keys fewer than this many positions away; 0 for no window.
        mask: The kind of an array mask, or None.
        bounded: Whether `keys` counts the slots of whole buffers, and an array on the device says
            which of them hold keys. That is how a replayed step asks.
        scale: What multiplies the scores; 0 stands for the inverse square root of `head_size`.
    """

    operation: ClassVar[str] = "attention"
    size_field: ClassVar[str] = "keys"

    heads: int
    kv_heads: int
    head_size: int
    keys: int
    rows: int = 1
    dtype: str = "bfloat16"
    batch: int = 1
    value_size: int = 0
    quantization: Quantization | None = None
    causal: bool = False
    window: int = 0
    mask: str | None = None
    sinks: bool = False
    bounded: bool = False
    scale: float = 0.0

    def __post_init__(self) -> None:
        for name in (*_NEEDED, "rows", "batch"):
            check_size(name, getattr(self, name))
        for name in ("value_size", "window"):
            if (size := getattr(self, name)) != 0 or type(size) is not int:
                check_size(name, size)
        for name in ("causal", "sinks", "bounded"):
            check_choice(f"{name} flag", getattr(self, name), (False, True))
        check_choice("dtype", self.dtype, ITEM_BYTES)
        check_choice("mask", self.mask, MASKS)
        if type(self.scale) not in (int, float) or not abs(self.scale) < 2**127:
            raise AutotuneError(f"scale must be a finite number, not {self.scale!r:.80}")
        object.__setattr__(self, "value_size", self.value_size or self.head_size)
        object.__setattr__(self, "scale", float(self.scale or self.head_size**-0.5))
        # A lone row is the last, and sees every key either way.
        object.__setattr__(self, "causal", self.causal and self.rows > 1)
        self._check_sizes()

    def _check_sizes(self) -> None:
        if self.heads % self.kv_heads:
            raise AutotuneError(f"{self.heads} heads cannot share {self.kv_heads} KV heads equally")
        if self.rows > MOST_ROWS:
            raise AutotuneError(f"attention for over {MOST_ROWS} query rows is left to MLX")
        # Every problem of an entry has the same range of keys, and none has more rows than keys.
        if not (least := self.row_range[1]) <= self.keys <= MOST_KEYS:
            raise AutotuneError(
                f"attention for {self.rows} query rows is tuned for {least} to {MOST_KEYS} keys"
            )
        if packing := self.quantization:
            if not packing.affine or packing.bits not in (4, 8):
                raise AutotuneError(f"a quantized cache is tuned at 4 and 8 bits, not as {packing}")
            if self.head_size % packing.group_size or self.value_size % packing.group_size:
                raise AutotuneError(f"a head is not a whole number of {packing.group_size}-groups")

    def to_record(self) -> Record:
        own = {name: getattr(self, name) for name in _PLAIN_FIELDS}
        return {"op": self.op, **own, **packing_to_record(self.quantization)}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """It is causal unless the record says otherwise, or names a mask."""
        if missing := [name for name in _NEEDED if name not in record]:
            raise AutotuneError(f"{missing[0]} is missing; attention needs {', '.join(_NEEDED)}")
        given = {name: record[name] for name in _PLAIN_FIELDS if name in record}
        given.setdefault("causal", given.get("mask") is None)
        return cls(**given, quantization=packing_from_record(record))

    @classmethod
    def from_text(cls, text: str, options: Mapping[str, Any]) -> Self | None:
        """Reads `attention:` and then a record's fields, where a bare name stands for true."""
        names = (*_PLAIN_FIELDS, "bits", "group_size")
        record = fields.to_record(text, options, names, _EXAMPLE)
        return None if record is None else cls.from_record(record)

    @property
    def group(self) -> int:
        """The query heads that share each KV head."""
        return self.heads // self.kv_heads

    @property
    def step_tokens(self) -> int:
        """Those of the model step that poses it."""
        return self.batch * self.rows

    @property
    def settings(self) -> tuple[float, int]:
        """What changes its result, though neither its key nor its arrays show it."""
        return self.scale, self.window

    @property
    def row_range(self) -> tuple[int, int]:
        return next(rows for rows in _ROW_RANGES if self.rows <= rows[1])

    @property
    def size_range(self) -> tuple[int, int]:
        least, most = key_range(self.keys)
        return max(least, self.row_range[1]), most

    @property
    def compiled(self) -> Self:
        return replace(self, keys=self.size_range[1], rows=self.row_range[1])

    @property
    def as_replayed(self) -> Self:
        """Bounds take the place of the mask that a cache makes."""
        return replace(self, bounded=True, mask=None)

    @property
    def key(self) -> str:
        """Kernels take the scale, the window and the batch as values.

        Stock's choice of kernel depends on the batch, but with bounds it has no fast one to lose.
        """
        batch = "any" if self.bounded else _two_octaves(self.batch)[1]
        sizes = f"{self.heads}/{self.kv_heads}x{self.head_size}/{self.value_size}"
        ranges = f"rows<={self.row_range[1]} keys<={self.size_range[1]} batch<={batch}"
        return f"attention {sizes} {ranges} {self._words('window')}"

    @property
    def shape(self) -> str:
        values = f"/{self.value_size}" * (self.value_size != self.head_size)
        batch = f"{self.batch}x" * (self.batch > 1)
        heads = f"{self.heads}/{self.kv_heads} heads of {self.head_size}{values}"
        return f"{heads}, {batch}{self.rows} by {self.keys} keys"

    @property
    def kind(self) -> str:
        return f"attention {self._words(f'window {self.window}')}"

    def _words(self, window: str) -> str:
        present = {
            self.dtype: True,
            f"{self.quantization} cache": self.quantization,
            "causal": self.causal,
            window: self.window,
            f"{self.mask} mask": self.mask,
            "sinks": self.sinks,
            "bounded": self.bounded,
        }
        return " ".join(word for word, holds in present.items() if holds)

    @property
    def region(self) -> str:
        return "attention"

    @property
    def _seen_keys(self) -> int:
        return min(self.keys, self.window + self.rows - 1) if self.window else self.keys

    @property
    def _bytes_per_key(self) -> int:
        """Of one key and its value, in all the KV heads of the batch."""
        items, packing = self.head_size + self.value_size, self.quantization
        size = items * ITEM_BYTES[self.dtype]
        if packing:
            size = items * packing.bits // 8 + 2 * size // packing.group_size
        return self.batch * self.kv_heads * size

    @property
    def _query_items(self) -> int:
        return self.batch * self.heads * self.rows * (self.head_size + self.value_size)

    @property
    def flops(self) -> int:
        return 2 * self._query_items * self._seen_keys

    @property
    def moved_bytes(self) -> int:
        return self._seen_keys * self._bytes_per_key + self._query_items * ITEM_BYTES[self.dtype]

    @property
    def weight_bytes(self) -> int:
        return self.keys * self._bytes_per_key

    @property
    def tuning_bytes(self) -> int:
        """Verifying makes a few float32 copies of the cache and of the scores."""
        cache = self.kv_heads * (self.head_size + self.value_size)
        return 16 * self.batch * self.keys * (cache + self.heads * self.rows)

    def distance(self, other: Problem) -> float:
        """Masks, sinks and bounds hardly change which tiles are best."""
        if not isinstance(other, Attention) or other.quantization != self.quantization:
            return inf
        if (other.head_size, other.value_size) != (self.head_size, self.value_size):
            return inf
        packed = other.group * other.rows / (self.group * self.rows)
        return abs(log2(other.weight_bytes / self.weight_bytes)) + 2 * abs(log2(packed))


_PLAIN_FIELDS = tuple(
    field.name for field in dataclasses.fields(Attention) if field.name != "quantization"
)
