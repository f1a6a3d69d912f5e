"""What search, store, service and report know of any operation's problem. It has no arrays."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace
from math import inf, log2
from typing import TYPE_CHECKING, Any, ClassVar, Self

from autotune.errors import AutotuneError

Record = dict[str, Any]

# MLX holds each dimension in a 32-bit signed integer.
LARGEST_SIZE = 2**31 - 1


def cdiv(size: int, step: int) -> int:
    """How many steps cover `size`."""
    return -(-size // step)


def octave(size: int) -> tuple[int, int]:
    """The sizes above one power of two, up to the next, that include `size`."""
    top = 1 << (size - 1).bit_length()
    return top // 2 + 1, min(top, LARGEST_SIZE)


def check_size(name: str, value: object) -> None:
    """Raise unless `value` can be the length of an axis."""
    if type(value) is not int or not 1 <= value <= LARGEST_SIZE:
        raise AutotuneError(
            f"{name} must be a whole number from 1 to {LARGEST_SIZE}, not {value!r:.80}"
        )


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        listed = ", ".join(str(choice) for choice in choices)
        raise AutotuneError(f"unknown {name} {value!r:.80}; choose from {listed}")


def check_epsilon(value: object) -> None:
    """Raise unless `value` is an RMSNorm's epsilon, or None for no norm."""
    if value is not None and not (type(value) is float and 0 < value < 1):
        raise AutotuneError(f"norm must be an epsilon between 0 and 1, not {value!r:.80}")


@dataclass(frozen=True, slots=True)
class Problem(ABC):
    """What is computed. Each operation has one frozen dataclass under this.

    One of its fields, `size_field`, varies from call to call: M for a product, keys for attention.
    """

    # The name of its `Operation`.
    operation: ClassVar[str]
    size_field: ClassVar[str]

    if TYPE_CHECKING:

        @property
        def dtype(self) -> str: ...

    @abstractmethod
    def to_record(self) -> Record:
        """Its fields as JSON values, with its `op`."""

    def to_workload_row(self, calls: int) -> Record:
        """Its record, with what says how soon it is tuned. A result stores none of that."""
        return self.to_record() | {"calls": calls}

    @property
    @abstractmethod
    def key(self) -> str:
        """What its entry is stored under: the same text for every size in `size_range`.

        It is part of the database's format, so its spelling never changes.
        """

    @property
    @abstractmethod
    def size_range(self) -> tuple[int, int]:
        """The least and greatest size that share one compiled kernel."""

    @property
    @abstractmethod
    def shape(self) -> str:
        """Its sizes, as text."""

    @property
    @abstractmethod
    def kind(self) -> str:
        """Everything but the shape, in words."""

    @property
    @abstractmethod
    def region(self) -> str:
        """A class of shapes. The families that name it are tried first."""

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
        """The name that users see, which is that of the function that poses it."""
        return self.operation

    @property
    def size(self) -> int:
        size: int = getattr(self, self.size_field)
        return size

    @property
    def step_tokens(self) -> int:
        """The tokens in the model's step that poses it. Search takes small steps first."""
        return self.size

    @property
    def size_text(self) -> str:
        """Its size for a sentence, such as "M=4" or "keys=512"."""
        name = self.size_field
        return f"{name.upper() if len(name) == 1 else name}={self.size}"

    def at(self, size: int) -> Self:
        """The same problem at another size."""
        return self if size == self.size else replace(self, **{self.size_field: size})

    @property
    def compiled(self) -> Self:
        """What its kernel is compiled for: the problem at the top of its range."""
        return self.at(self.size_range[1])

    @property
    def features(self) -> frozenset[str]:
        """Its optional attributes. Only a family that lists them all is offered it."""
        return frozenset()

    @property
    def settings(self) -> tuple[object, ...]:
        """What changes its result, though neither its key nor its arrays show it."""
        return ()

    @property
    def parts(self) -> tuple["Problem", ...]:
        """For a fused problem, those that run when it has no winner, and that it must beat."""
        return ()

    @property
    def as_replayed(self) -> Self:
        """The problem that a replayed step poses in its place. Search takes that one first."""
        return self

    @property
    def backward(self) -> "Problem | None":
        """The problem that gives the gradient of its first array, where that is one problem."""
        return None

    @property
    def traceable(self) -> bool:
        """Whether its stock call can be put under `mx.compile`."""
        return True

    @property
    def cost(self) -> float:
        """A rough time, in bytes fetched: on any chip, one takes as long as some 100 operations."""
        return self.moved_bytes + self.flops / 100

    def same_weights(self, other: "Problem") -> bool:
        """Whether the two differ in nothing but their size."""
        size = max(self.size, other.size)
        return type(other) is type(self) and self.at(size) == other.at(size)

    def distance(self, other: "Problem") -> float:
        """How little `other`'s winner says about this one's, in doublings. Infinite for nothing."""
        alike = type(other) is type(self) and other.kind == self.kind
        return abs(log2(self.cost / other.cost)) if alike else inf

    def __str__(self) -> str:
        return f"{self.shape} {self.kind}"
