"""Describes a short program over rows, as whole numbers."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated, Any, ClassVar, NamedTuple

from autotune.errors import AutotuneError
from autotune.ops.fields import Size, Spread, such_that
from autotune.ops.formats import ITEM_BYTES, Dtype
from autotune.ops.problem import LaunchBound

MOST_READS, MOST_STEPS = 8, 16
# Up to so many rows and elements the launch sets the time, so one entry serves them all.
_FEW_ROWS, _FEW_ELEMENTS = 1024, 2**20


class Operator(IntEnum):
    """What a step computes. Stored problems and the kernels hold these numbers."""

    NUMBER = 0
    CAST = 1
    NEGATIVE = 2
    SQUARE = 3
    SIGMOID = 4
    TANH = 5
    NORM = 6
    WEIGHTED_NORM = 7
    ADD = 8
    SUBTRACT = 9
    MULTIPLY = 10
    DIVIDE = 11
    MAXIMUM = 12
    MINIMUM = 13

    @property
    def arity(self) -> int:
        return (self >= Operator.CAST) + (self >= Operator.WEIGHTED_NORM)


NORMS = Operator.NORM, Operator.WEIGHTED_NORM


class Read(NamedTuple):
    """Takes column `c` of a row from element `start + c * stride` of `length` in an array.

    Attributes:
        wide: 1 if the array is float32, whatever the problem's dtype.
        per_row: 1 if the array has `length` elements for each row, and 0 if all rows share them.
    """

    wide: int
    per_row: int
    length: int
    start: int
    stride: int


class Step(NamedTuple):
    """Makes one value from earlier ones, and rounds it. Values count from the first read.

    Attributes:
        wide: 1 if the value is float32, whatever the problem's dtype.
        bits: Those of a float32: the number itself, or a norm's epsilon.
    """

    operator: int
    wide: int
    first: int = 0
    second: int = 0
    bits: int = 0

    @property
    def operands(self) -> tuple[int, ...]:
        return (self.first, self.second)[: Operator(self.operator).arity]

    @property
    def number(self) -> float:
        return float(struct.unpack(">f", self.bits.to_bytes(4))[0])


def _is_fives(numbers: object) -> bool:
    whole = type(numbers) is tuple and all(type(n) is int and 0 <= n < 2**32 for n in numbers)
    return whole and len(numbers) % 5 == 0  # type: ignore[arg-type]


def _listed(name: str) -> Spread:
    """Write a tuple of numbers as a list in a record."""

    def read(record: Mapping[str, Any]) -> Any:
        return tuple(value) if type(value := record.get(name, [])) is list else value

    return Spread(lambda numbers: {name: list(numbers)}, read)


def _fives(numbers: tuple[int, ...]) -> list[tuple[int, ...]]:
    return [numbers[at : at + 5] for at in range(0, len(numbers), 5)]


_check_fives = such_that(_is_fives, "a list of whole numbers of 32 bits, five for each")


@dataclass(frozen=True, slots=True)
class Rowwise(LaunchBound):
    """Each of `tokens` rows of `width` elements is the last value of a program.

    A row may also be one head of a token, or one expert's result for it.

    Attributes:
        reads, steps: The fields of each `Read` and of each `Step`, end to end.
    """

    operation: ClassVar[str] = "rowwise"

    width: Size
    dtype: Dtype = "bfloat16"
    reads: Annotated[tuple[int, ...], _check_fives, _listed("reads")] = ()
    steps: Annotated[tuple[int, ...], _check_fives, _listed("steps")] = ()

    @classmethod
    def of(
        cls, rows: int, width: int, dtype: str, reads: Sequence[Read], steps: Sequence[Step] = ()
    ) -> "Rowwise":
        flat = (tuple(int(n) for each in items for n in each) for items in (reads, steps))
        return cls(rows, width, dtype, *flat)

    def check(self) -> None:
        reads, steps = self.each_read, self.each_step
        if not (0 < len(reads) <= MOST_READS and len(steps) <= MOST_STEPS and reads[0].per_row):
            raise AutotuneError(
                f"a program has 1 to {MOST_READS} reads, of which the first is per row, "
                f"and up to {MOST_STEPS} steps"
            )
        if any(r.wide > 1 or r.per_row > 1 for r in reads) or any(s.wide > 1 for s in steps):
            raise AutotuneError("wide and per_row must be 0 or 1")
        if any(r.start + (self.width - 1) * r.stride >= r.length for r in reads):
            raise AutotuneError("a read goes past its length")
        if self._longest > _FEW_ELEMENTS:
            raise AutotuneError(f"a width or a length is over {_FEW_ELEMENTS}")
        per_row = [bool(read.per_row) for read in reads]
        for step in steps:
            if step.operator >= len(Operator) or max(step.first, step.second) >= len(per_row):
                raise AutotuneError("a step has an unknown operator, or reads a later value")
            if step.operator == Operator.WEIGHTED_NORM and per_row[step.second]:
                raise AutotuneError("a norm's weight must be the same for every row")
            per_row.append(any(per_row[value] for value in step.operands))

    @property
    def each_read(self) -> list[Read]:
        return list(map(Read._make, _fives(self.reads)))

    @property
    def each_step(self) -> list[Step]:
        return list(map(Step._make, _fives(self.steps)))

    @property
    def result(self) -> Read | Step:
        return (self.each_step or self.each_read)[-1]

    @property
    def has_norm(self) -> bool:
        return any(step.operator in NORMS for step in self.each_step)

    def dtype_of(self, value: Read | Step) -> str:
        return "float32" if value.wide else self.dtype

    @property
    def _longest(self) -> int:
        return max(self.width, *(read.length for read in self.each_read))

    @property
    def few_tokens(self) -> int:
        return min(_FEW_ROWS, _FEW_ELEMENTS // self._longest)

    @property
    def wins_a_tie(self) -> bool:
        return True

    @property
    def kind(self) -> str:
        """Its steps, with their operands' places, as in "rowwise float16 tanh(0) add(1,2)"."""

        def text(step: Step) -> str:
            if step.operator == Operator.NUMBER:
                return f"{step.number:g}"
            return f"{Operator(step.operator).name.lower()}({','.join(map(str, step.operands))})"

        return f"rowwise {self.dtype} {' '.join(map(text, self.each_step)) or 'copy'}"

    @property
    def flops(self) -> int:
        return self.tokens * self.width * max(1, len(self.each_step))

    def _row_bytes(self, per_row: bool) -> int:
        reads = (read for read in self.each_read if read.per_row == per_row)
        return sum(ITEM_BYTES[self.dtype_of(r)] * (self.width if r.stride else 1) for r in reads)

    @property
    def moved_bytes(self) -> int:
        written = self.width * ITEM_BYTES[self.dtype_of(self.result)]
        return self.tokens * (self._row_bytes(True) + written) + self._row_bytes(False)

    @property
    def weight_bytes(self) -> int:
        """What all rows share, or 1 if nothing, since timing divides by this."""
        return self._row_bytes(False) or 1
