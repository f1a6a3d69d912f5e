"""Describes attention for the few query rows of a step, or for the many of a prompt."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import inf, log2
from typing import Annotated, Any, ClassVar, Self

from autotune.errors import AutotuneError
from autotune.ops.fields import Flag, Size, SizeOrZero, one_of, such_that
from autotune.ops.formats import ITEM_BYTES, Dtype, Packing
from autotune.ops.problem import Problem, octave, words

MASKS = (None, "boolean", "additive")
# The most rows of a step. More are a prompt, which is a feature that a family must list.
MOST_ROWS = 16
PROMPT = f"over {MOST_ROWS} query rows"
# Positions, with a window on either side, are 32-bit in the kernels.
MOST_KEYS = 2**28
_FIRST_RANGE = 1024
_ROW_RANGES = ((1, 1), (2, 4), (5, 8), (9, MOST_ROWS))
# A prompt's last ranges also serve all that is longer. What its rewrites save only grows with the
# rows and keys, and stock would store gigabytes of scores for each timed call.
_PROMPT_ROW_RANGES = ((MOST_ROWS + 1, 128), (129, 512), (513, 1024), (1025, 2048))
_MOST_TIMED_KEYS = 4096
# For larger heads MLX mostly stores every score, and for more rows that is worth tuning.
_LARGEST_FUSED_HEAD, _SHORT_PROMPT = 128, 512
UNTUNED_PROMPT = (
    f"attention for {PROMPT} is tuned only with a known sliding window, a quantized cache, over "
    f"{_SHORT_PROMPT} causal rows and heads over {_LARGEST_FUSED_HEAD}, or a short prompt on CUDA"
)
_check_scale = such_that(lambda v: type(v) in (int, float) and abs(v) < 2**127, "a finite number")


def key_range(keys: int) -> tuple[int, int]:
    """Give the range of keys that share a kernel with this many. It ends at a power of four."""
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
    recorded_last: ClassVar[tuple[str, ...]] = ("quantization",)

    heads: Size
    kv_heads: Size
    head_size: Size
    keys: Size
    rows: Size = 1
    dtype: Dtype = "bfloat16"
    batch: Size = 1
    value_size: SizeOrZero = 0
    quantization: Packing = None
    causal: Flag = False
    window: SizeOrZero = 0
    mask: Annotated[str | None, one_of(*MASKS)] = None
    sinks: Flag = False
    bounded: Flag = False
    scale: Annotated[float, _check_scale] = 0.0

    def check(self) -> None:
        object.__setattr__(self, "value_size", self.value_size or self.head_size)
        object.__setattr__(self, "scale", float(self.scale or self.head_size**-0.5))
        # A lone row is the last, and sees every key either way.
        object.__setattr__(self, "causal", self.causal and self.rows > 1)
        if self.heads % self.kv_heads:
            raise AutotuneError(f"{self.heads} heads cannot share {self.kv_heads} KV heads equally")
        tuned = self.causal if self.window else self.quantization or self.wide_prompt
        if self.prompt and (self.bounded or not (tuned or self.planned)):
            raise AutotuneError(UNTUNED_PROMPT)
        # Every step of an entry has the same range of keys, and nothing has more rows than keys.
        if not (least := self.rows if self.prompt else self.row_range[1]) <= self.keys <= MOST_KEYS:
            raise AutotuneError(
                f"attention for {self.rows} query rows is tuned for {least} to {MOST_KEYS} keys"
            )
        if packing := self.quantization:
            if not packing.affine or packing.bits not in (4, 8):
                raise AutotuneError(f"a quantized cache is tuned at 4 and 8 bits, not as {packing}")
            if self.head_size % packing.group_size or self.value_size % packing.group_size:
                raise AutotuneError(f"a head is not a whole number of {packing.group_size}-groups")

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Read a record. It is causal unless the record says otherwise, or names a mask."""
        return super(Attention, cls).from_record({"causal": record.get("mask") is None, **record})

    @property
    def heads_per_kv(self) -> int:
        """The query heads that share each KV head."""
        return self.heads // self.kv_heads

    @property
    def prompt(self) -> bool:
        return self.rows > MOST_ROWS

    @property
    def wide_prompt(self) -> bool:
        """Whether it is a long, plain, causal prompt whose heads are too large for cuDNN."""
        plain = self.causal and not (self.window or self.mask or self.quantization)
        return plain and self.rows > _SHORT_PROMPT and self.head_size > _LARGEST_FUSED_HEAD

    @property
    def planned(self) -> bool:
        """Whether it is a short causal prompt that stock MLX gives to cuDNN on CUDA.

        cuDNN builds a plan for each new length, which takes longer than such attention itself.
        """
        fused = max(self.head_size, self.value_size) <= _LARGEST_FUSED_HEAD
        plain = not (self.window or self.quantization or self.mask == "additive")
        short = self.rows > MOST_ROWS and self.keys <= _MOST_TIMED_KEYS
        return fused and plain and short and self.causal and self.dtype != "float32"

    @property
    def features(self) -> frozenset[str]:
        return frozenset([PROMPT] * self.prompt)

    @property
    def traceable(self) -> bool:
        """Only a step is compiled when it is replayed."""
        return not self.prompt

    @property
    def step_tokens(self) -> int:
        return self.batch * self.rows

    @property
    def settings(self) -> tuple[float, int]:
        return self.scale, self.window

    @property
    def row_range(self) -> tuple[int, int]:
        if self.planned:
            return MOST_ROWS + 1, _PROMPT_ROW_RANGES[-1][1]
        ranges = _PROMPT_ROW_RANGES if self.prompt else _ROW_RANGES
        return next((rows for rows in ranges if self.rows <= rows[1]), ranges[-1])

    @property
    def size_range(self) -> tuple[int, int]:
        if not self.prompt:
            least, most = key_range(self.keys)
            return max(least, self.row_range[1]), most
        if self.planned:
            return self.row_range[0], _MOST_TIMED_KEYS
        timed = min(self.keys, max(_MOST_TIMED_KEYS, 2 * self.window))
        least, most = key_range(timed) if timed <= _FIRST_RANGE else octave(timed)
        return max(least, self.row_range[0]), most

    def at(self, size: int) -> Self:
        """Give the same problem with this many keys. A prompt keeps no more rows than that."""
        return replace(self, keys=size, rows=min(self.rows, size) if self.prompt else self.rows)

    @property
    def compiled(self) -> Self:
        return replace(self, keys=self.size_range[1], rows=self.row_range[1])

    @property
    def as_replayed(self) -> Self:
        """The same problem, with bounds in place of the mask that a cache makes."""
        return self if self.prompt else replace(self, bounded=True, mask=None)

    @property
    def rival(self) -> str:
        """Winners of 0.1.0 beat attention over whole buffers with a mask, which is slower."""
        return "unreplayed" if self.bounded else ""

    @property
    def as_recorded(self) -> Self:
        """A few keys say nothing about the best split, so the first range is tuned at its top.

        A prompt is tuned for one sequence and the fewest rows of its range, where it gains least.
        One that would go to cuDNN is tuned at a long length, since that is where it gains least.
        """
        if self.prompt:
            rows = _PROMPT_ROW_RANGES[-1] if self.planned else self.row_range
            return replace(self.compiled, rows=rows[0], batch=1)
        return self.at(max(self.keys, _FIRST_RANGE))

    @property
    def unreplayed(self) -> "Attention":
        """The attention that mlx-lm runs where a replayed step runs this bounded one.

        Its cache hands out only the keys in use, and a rotating one only those in the window. It
        needs an array mask if the rows' windows differ. A batch may bring one too, but shares its
        entry with one sequence, which does not.
        """
        if not self.bounded:
            return self
        keys = max(self._seen_keys, self.row_range[1])
        banded = 0 < self.window < keys
        mask, causal = self.mask or ("boolean" if banded else None), self.causal and not banded
        return replace(self, keys=keys, bounded=False, window=0, mask=mask, causal=causal)

    @property
    def key(self) -> str:
        """The key leaves out the scale and the window's length, which kernels take as values.

        A replayed step has one entry for every batch, and so has a prompt. A prompt's key holds
        the window's length, since that decides what can be skipped.
        """
        batch = "any" if self.bounded or self.prompt else _two_octaves(self.batch)[1]
        sizes = f"{self.heads}/{self.kv_heads}x{self.head_size}/{self.value_size}"
        ranges = f"rows<={self.row_range[1]} keys<={self.size_range[1]} batch<={batch}"
        window = words("window", self.prompt and self.window)
        return f"attention {sizes} {ranges} {self._words(window)}"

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
        cache, mask = (
            self.quantization and f"{self.quantization} cache",
            self.mask and f"{self.mask} mask",
        )
        seen = "causal" * self.causal, self.window and window, mask
        return words(self.dtype, cache, *seen, "sinks" * self.sinks, "bounded" * self.bounded)

    @property
    def region(self) -> str:
        return "attention"

    @property
    def _seen_keys(self) -> int:
        return min(self.keys, self.window + self.rows - 1) if self.window else self.keys

    @property
    def _bytes_per_key(self) -> int:
        """The bytes of one key and its value, in all the KV heads of the batch."""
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
        return 2 * self._query_items * min(self.keys, self.window or self.keys)

    @property
    def moved_bytes(self) -> int:
        return self._seen_keys * self._bytes_per_key + self._query_items * ITEM_BYTES[self.dtype]

    @property
    def weight_bytes(self) -> int:
        return self.keys * self._bytes_per_key

    @property
    def tuning_bytes(self) -> int:
        """The few float32 copies of the cache and of the scores that verifying makes."""
        cache = self.kv_heads * (self.head_size + self.value_size)
        return 16 * self.batch * self.keys * (cache + self.heads * self.rows)

    def distance(self, other: Problem) -> float:
        """Compare caches and packed rows. Masks, sinks and bounds hardly change the best tile."""
        if not isinstance(other, Attention) or other.quantization != self.quantization:
            return inf
        sizes = (other.head_size, other.value_size) == (self.head_size, self.value_size)
        if not sizes or other.prompt != self.prompt:
            return inf
        packed = other.heads_per_kv * other.rows / (self.heads_per_kv * self.rows)
        return abs(log2(other.weight_bytes / self.weight_bytes)) + 2 * abs(log2(packed))
