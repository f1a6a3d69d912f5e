"""Describes a problem of any operation, for search, the store and reports. It holds no arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields, replace
from functools import cache
from math import inf, log2
from operator import attrgetter
from typing import TYPE_CHECKING, ClassVar, Self

from autotune.ops.fields import LARGEST_SIZE, Declared, Record, Size


def cdiv(size: int, step: int) -> int:
    """Count the steps that cover `size`."""
    return -(-size // step)


def octave(size: int) -> tuple[int, int]:
    """Give the range that holds `size`: from above one power of two, up to the next."""
    top = 1 << (size - 1).bit_length()
    return top // 2 + 1, min(top, LARGEST_SIZE)


def words(*items: object, between: str = " ") -> str:
    """Join the items that are not empty, None, False or 0."""
    return between.join(str(item) for item in items if item)


@dataclass(frozen=True, slots=True)
class Problem(Declared, ABC):
    """What is computed. Each operation has one frozen dataclass under this.

    One of its fields, `size_field`, varies from call to call: M for a product, keys for attention.
    """

    # The name of its `Operation`.
    operation: ClassVar[str]
    size_field: ClassVar[str]

    if TYPE_CHECKING:

        @property
        def dtype(self) -> str: ...

    def to_record(self) -> Record:
        """Give its fields as JSON values, with its `op`."""
        record = Declared.to_record(self)
        return record if "op" in record else {"op": self.op} | record

    def to_workload_row(self, calls: int) -> Record:
        """Give its record with what says how soon it is tuned, which a result does not store."""
        return self.to_record() | {"calls": calls}

    @property
    def key(self) -> str:
        """The text that its entry is stored under, which is the same for all of `size_range`.

        It is part of the database's format, so its spelling never changes. This one lists the
        record's values, and names those that a record may leave out.
        """
        always, record = {"op", *self.always_recorded()}, self.compiled.to_record()
        return "/".join(str(v) if name in always else f"{name}:{v}" for name, v in record.items())

    @property
    def size_range(self) -> tuple[int, int]:
        """The least and greatest size that share one compiled kernel."""
        return octave(self.size)

    @property
    def shape(self) -> str:
        """Its sizes as text, such as "4x4096"."""
        values = (getattr(self, name) for name in self.needed())
        return "x".join(str(value) for value in values if type(value) is int)

    @property
    @abstractmethod
    def kind(self) -> str:
        """Everything but the shape, in words."""

    @property
    def region(self) -> str:
        """A class of shapes. The families that name it are tried first."""
        return self.operation

    @property
    @abstractmethod
    def flops(self) -> int: ...

    @property
    @abstractmethod
    def moved_bytes(self) -> int:
        """The fewest bytes that any kernel must read and write."""

    @property
    @abstractmethod
    def weight_bytes(self) -> int:
        """The size of the arrays that timing keeps copies of, so that none is read from cache."""

    @property
    def variants(self) -> int:
        """The sets of operands that timing draws for each copy, if a call reads only part of it."""
        return 1

    @property
    def tuning_bytes(self) -> int:
        """The memory that making and verifying its arrays takes, beside those copies."""
        return 8 * self.moved_bytes

    @property
    def op(self) -> str:
        """The name that users see: that of the function which a program calls for it."""
        return self.operation

    @property
    def size(self) -> int:
        size: int = getattr(self, self.size_field)
        return size

    @property
    def step_tokens(self) -> int:
        """The tokens in the model's step that it belongs to. Search takes small steps first."""
        return self.size

    @property
    def size_text(self) -> str:
        """Its size for a sentence, such as "M=4" or "keys=512"."""
        name = self.size_field
        return f"{name.upper() if len(name) == 1 else name}={self.size}"

    def at(self, size: int) -> Self:
        """Give the same problem at another size."""
        return self if size == self.size else replace(self, **{self.size_field: size})

    @property
    def compiled(self) -> Self:
        """The problem at the top of its range, which its kernel is compiled for."""
        return self.at(self.size_range[1])

    @property
    def features(self) -> frozenset[str]:
        """Its optional attributes. Only a family that lists them all is offered it."""
        return frozenset()

    @property
    def settings(self) -> tuple[object, ...]:
        """The values that change its result, but are in neither its key nor its arrays."""
        return ()

    @property
    def parts(self) -> tuple["Problem", ...]:
        """The unfused problems that run if it has no winner, and that a winner must beat."""
        return ()

    @property
    def wins_a_tie(self) -> bool:
        """Whether it exists only to keep MLX's operations from between a graph's own launches."""
        return False

    @property
    def rival(self) -> str:
        """A name for what it is raced against, once that has changed since a release.

        A winner's digest covers it, so one that beat the earlier rival is stale.
        """
        return ""

    @property
    def as_replayed(self) -> Self:
        """The problem that a replayed step runs in its place. Search takes that one first."""
        return self

    @property
    def as_recorded(self) -> Self:
        """The problem of its range under which its calls are counted, and so are tuned."""
        return self

    @property
    def backward(self) -> "Problem | None":
        """The problem that gives the gradients of its first arrays, where that is one problem."""
        return None

    @property
    def traceable(self) -> bool:
        """Whether its stock call can be put under `mx.compile`."""
        return True

    @property
    def cost(self) -> float:
        """A rough time, in bytes fetched: on any chip, one takes as long as some 100 operations."""
        return self.moved_bytes + self.flops / 100

    def distance(self, other: "Problem") -> float:
        """Measure how unlike the two are, in doublings. Infinite if their winners are unrelated."""
        alike = type(other) is type(self) and other.kind == self.kind
        return abs(log2(self.cost / other.cost)) if alike else inf

    def __str__(self) -> str:
        return f"{self.shape} {self.kind}"


@dataclass(frozen=True, slots=True)
class LaunchBound(Problem):
    """A problem so small that the launch sets its time. `tokens` counts those of all sequences."""

    size_field: ClassVar[str] = "tokens"

    tokens: Size

    @property
    def few_tokens(self) -> int:
        """The most tokens that the first entry serves."""
        return 256

    @property
    def size_range(self) -> tuple[int, int]:
        return (1, self.few_tokens) if self.tokens <= self.few_tokens else octave(self.tokens)

    @property
    def step_tokens(self) -> int:
        """The smallest step of its range, which needs the entry soonest."""
        return self.size_range[0]

    @property
    def region(self) -> str:
        return "elementwise"


def weights_of(problem: Problem) -> Hashable:
    """Make a key that is equal for problems that differ only in their size."""
    return _other_fields(type(problem))(problem)


@cache
def _other_fields(kind: type[Problem]) -> Callable[[Problem], Hashable]:
    compared = (f.name for f in fields(kind) if f.compare and f.name != kind.size_field)
    return attrgetter("operation", *compared)
