"""Frozen values: what is multiplied (`Problem`) and how (`Config`)."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from autotune.errors import AutotuneError

ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
LAYOUTS = ("nt", "nn", "tn", "tt")
ACTIVATIONS = ("relu", "gelu", "silu", "swiglu")
# For each of MLX's modes: its bit widths and its group sizes, defaults first.
FORMATS = {
    "affine": ((4, 1, 2, 3, 5, 6, 8), (64, 32, 128)),
    "mxfp4": ((4,), (32,)),
    "nvfp4": ((4,), (16,)),
    "mxfp8": ((8,), (32,)),
}
LARGEST_EXACT_M = 16
LARGEST_GROUP = 3
# MLX holds each dimension in a 32-bit signed integer.
LARGEST_SIZE = 2**31 - 1


def cdiv(size: int, step: int) -> int:
    """How many steps cover `size`."""
    return -(-size // step)


def check_size(name: str, value: object) -> None:
    """Raise unless `value` can be the length of an axis."""
    if type(value) is not int or not 1 <= value <= LARGEST_SIZE:
        raise AutotuneError(
            f"{name} must be a whole number from 1 to {LARGEST_SIZE}, not {value!r}"
        )


def _check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        listed = ", ".join(str(choice) for choice in choices)
        raise AutotuneError(f"unknown {name} {value!r}; choose from {listed}")


@dataclass(frozen=True, slots=True)
class Quantization:
    """A packed weight format, named as `mx.quantize` names it."""

    bits: int = 4
    group_size: int = 64
    mode: str = "affine"

    def __post_init__(self) -> None:
        _check_choice("quantization mode", self.mode, FORMATS)
        widths, groups = FORMATS[self.mode]
        _check_choice(f"{self.mode} bit width", self.bits, sorted(widths))
        _check_choice(f"{self.mode} group size", self.group_size, sorted(groups))

    @classmethod
    def of(cls, bits: int | None, group_size: int | None, mode: str = "affine") -> Self:
        """The format with MLX's defaults for the mode in place of None."""
        _check_choice("quantization mode", mode, FORMATS)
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


@dataclass(frozen=True, slots=True)
class Epilogue:
    """What follows the product, in order: a length-N bias, an activation, an MxN residual.

    "gelu" is the exact form, with erf. "swiglu" joins a group of two: silu(first) * second.
    """

    bias: bool = False
    activation: str | None = None
    residual: bool = False

    def __post_init__(self) -> None:
        _check_choice("bias flag", self.bias, (False, True))
        if self.activation is not None:
            _check_choice("activation", self.activation, ACTIVATIONS)
        _check_choice("residual flag", self.residual, (False, True))

    @property
    def steps(self) -> tuple[str, ...]:
        """The names of the steps that are present."""
        named = ("bias" * self.bias, self.activation, "residual" * self.residual)
        return tuple(step for step in named if step)


@dataclass(frozen=True, slots=True)
class Problem:
    """An MxK by KxN product.

    Attributes:
        layout: How each operand is stored: "n" as written, "t" transposed. `x @ w.T` is "nt",
            and so is a quantized product with `transpose=True`.
        batch: How many independent products, each with its own weight.
        group: The widths of weights that share the input, adding up to N; empty for one weight.
        precision: "extended" when every matrix is a (high, low) pair of float32.
    """

    m: int
    n: int
    k: int
    dtype: str = "bfloat16"
    layout: str = "nt"
    quantization: Quantization | None = None
    batch: int = 1
    epilogue: Epilogue = Epilogue()
    group: tuple[int, ...] = ()
    precision: str = "standard"

    def __post_init__(self) -> None:
        for name, size in (("M", self.m), ("N", self.n), ("K", self.k), ("batch", self.batch)):
            check_size(name, size)
        _check_choice("dtype", self.dtype, ITEM_BYTES)
        _check_choice("layout", self.layout, LAYOUTS)
        _check_choice("precision", self.precision, ("standard", "extended"))
        self._check_group()
        self._check_quantization()
        if self.extended and (self.dtype != "float32" or self.quantization or not self.plain):
            raise AutotuneError("extended precision needs a plain, dense float32 product")

    def _check_group(self) -> None:
        for width in self.group:
            check_size("a width in a group", width)
        if self.group and not (2 <= len(self.group) <= LARGEST_GROUP and sum(self.group) == self.n):
            raise AutotuneError(
                f"a group needs 2 to {LARGEST_GROUP} widths that add up to N={self.n}, "
                f"not {len(self.group)} that add up to {sum(self.group)}"
            )
        if self.group and (self.layout != "nt" or self.batch > 1 or self.epilogue.residual):
            raise AutotuneError("a group needs layout nt, no batch and no residual")
        if self.gated and self.group != (self.n // 2,) * 2:
            raise AutotuneError("swiglu needs a group of two equal widths")

    def _check_quantization(self) -> None:
        if self.quantization is None:
            return
        if self.layout[0] == "t":
            raise AutotuneError(f"a quantized product has layout nt or nn, not {self.layout}")
        name, packed = ("K", self.k) if self.layout == "nt" else ("N", self.n)
        if packed % self.quantization.group_size:
            raise AutotuneError(
                f"{name}={packed} is not a multiple of the group size "
                f"{self.quantization.group_size}"
            )

    @property
    def extended(self) -> bool:
        return self.precision == "extended"

    @property
    def gated(self) -> bool:
        return self.epilogue.activation == "swiglu"

    @property
    def plain(self) -> bool:
        """Whether this is one product with nothing after it."""
        return not self.group and not self.epilogue.steps

    @property
    def op(self) -> str:
        """The operation's name."""
        if self.extended:
            return "extended_matmul"
        if self.plain:
            return "quantized_matmul" if self.quantization else "matmul"
        one_addend = self.epilogue.steps in (("bias",), ("residual",))
        return "addmm" if one_addend and not (self.group or self.quantization) else "linear"

    @property
    def widths(self) -> tuple[int, ...]:
        """N of each weight."""
        return self.group or (self.n,)

    @property
    def output_widths(self) -> tuple[int, ...]:
        """The last dimension of each output."""
        if self.extended:
            return (self.n, self.n)
        return self.widths[:1] if self.gated else self.widths

    @property
    def m_range(self) -> tuple[int, int]:
        """The least and greatest M that share a winner: exact up to 16, then octaves."""
        if self.m <= LARGEST_EXACT_M:
            return self.m, self.m
        top = 1 << (self.m - 1).bit_length()
        return top // 2 + 1, min(top, LARGEST_SIZE)

    @property
    def key(self) -> "Problem":
        """This problem at the top of its M range. Problems with one key share one winner."""
        top = self.m_range[1]
        return self if top == self.m else replace(self, m=top)

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype] * (2 if self.extended else 1)

    @property
    def weight_bytes(self) -> int:
        """The size of the right-hand operands as stored, scales included."""
        count, packing = self.batch * self.n * self.k, self.quantization
        if packing is None:
            return count * self.item_bytes
        per_group = 2 * self.item_bytes if packing.affine else 1
        return count * packing.bits // 8 + count // packing.group_size * per_group

    @property
    def moved_bytes(self) -> int:
        """The fewest bytes that any kernel must read and write."""
        columns = self.n // 2 if self.gated else self.n * (1 + self.epilogue.residual)
        return self.weight_bytes + self.batch * self.m * (self.k + columns) * self.item_bytes

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def cost(self) -> float:
        """A rough time, in bytes fetched: on any chip, one takes as long as some 100 operations."""
        return self.moved_bytes + self.flops / 100

    @property
    def shape(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def kind(self) -> str:
        """Everything but the shape, in words."""
        words = [self.dtype, self.layout, str(self.quantization or "")]
        words.append(f"batch={self.batch}" if self.batch > 1 else "")
        words.append("+".join(str(width) for width in self.group))
        words += [*self.epilogue.steps, "extended" * self.extended]
        return " ".join(word for word in words if word)

    def __str__(self) -> str:
        return f"{self.shape} {self.kind}"


@dataclass(frozen=True, slots=True)
class Config:
    """A family's name and one point of its space. It holds integers, never source code."""

    family: str
    items: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, family: str, params: Mapping[str, int]) -> Self:
        return cls(family, tuple(sorted(params.items())))

    @property
    def params(self) -> dict[str, int]:
        return dict(self.items)

    def __str__(self) -> str:
        return " ".join([self.family, *(f"{name}={value}" for name, value in self.items)])


STOCK = Config("stock")
