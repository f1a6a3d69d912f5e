"""Describes a product, with whatever is fused before and after it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import inf, log2
from typing import Annotated, Any, ClassVar, Self

from autotune.errors import AutotuneError
from autotune.ops.fields import (
    OMIT_DEFAULT,
    Declared,
    EpsilonOrNone,
    Flag,
    Size,
    Spread,
    check_size,
    one_of,
    unless,
)
from autotune.ops.formats import ITEM_BYTES, Dtype, Packing
from autotune.ops.matmul.regions import LARGEST_EXACT_M, classify
from autotune.ops.norm import UnitOffset, check_norm, norm_text
from autotune.ops.problem import Problem, octave, words

LAYOUTS = ("nt", "nn", "tn", "tt")
# Each of these joins a group of two: the activation of the first, times the second.
GLU_GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}
# The square of a ReLU. Metal's epilogue lacks it, so it is no part of `FEATURES`.
RELU2 = "relu2"
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", *GLU_GATES, RELU2)
LARGEST_GROUP = 4
# The most random values that are drawn for one weight.
DRAWN_ELEMENTS = 2**22
# Every family has the other activations.
_OPTIONAL = ("gelu_tanh", "geglu", "geglu_tanh")
FEATURES = frozenset({"norm", *_OPTIONAL})


@dataclass(frozen=True, slots=True)
class Epilogue(Declared):
    """What follows the product, in order: a length-N bias, an activation, an MxN residual.

    "gelu" is the exact form, with erf, and "gelu_tanh" the approximation.
    """

    bias: Flag = False
    activation: Annotated[str | None, unless(None, one_of(*ACTIVATIONS))] = None
    residual: Flag = False

    @property
    def steps(self) -> tuple[str, ...]:
        """The names of the steps that are present."""
        named = ("bias" * self.bias, self.activation, "residual" * self.residual)
        return tuple(step for step in named if step)


def _read_group(record: Mapping[str, Any]) -> tuple[int, ...]:
    if type(group := record.get("group", [])) is not list:
        raise AutotuneError(f"group must be a list of widths, not {group!r:.80}")
    return tuple(group)


@dataclass(frozen=True, slots=True)
class Matmul(Problem):
    """An MxK by KxN product.

    Attributes:
        layout: How each operand is stored: "n" as written, "t" transposed. `x @ w.T` is "nt",
            and so is a quantized product with `transpose=True`.
        batch: How many independent products, each with its own weight.
        group: The widths of weights that share the input, adding up to N; empty for one weight.
        precision: "extended" when every matrix is a (high, low) pair of float32.
        norm: The epsilon of an RMSNorm that x passes through first, or None.
        unit_offset: Whether that norm scales by `1 + weight`.
    """

    operation: ClassVar[str] = "matmul"
    size_field: ClassVar[str] = "m"
    recorded_last: ClassVar = ("op", "epilogue", "group", "precision", "norm", "unit_offset")

    m: Size
    n: Size
    k: Size
    dtype: Dtype = "bfloat16"
    layout: Annotated[str, one_of(*LAYOUTS)] = "nt"
    quantization: Packing = None
    batch: Size = 1
    epilogue: Annotated[Epilogue, Spread(Epilogue.to_record, Epilogue.from_record)] = Epilogue()
    group: Annotated[tuple[int, ...], Spread(lambda g: {"group": list(g)}, _read_group)] = ()
    precision: Annotated[str, one_of("standard", "extended")] = "standard"
    norm: Annotated[EpsilonOrNone, OMIT_DEFAULT] = None
    unit_offset: UnitOffset = False

    def check(self) -> None:
        self._check_group()
        self._check_quantization()
        check_norm(self)
        if self.norm and (self.layout != "nt" or self.batch > 1):
            raise AutotuneError("a norm needs layout nt and no batch")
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
            raise AutotuneError(f"{self.epilogue.activation} needs a group of two equal widths")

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

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        problem = super(Matmul, cls).from_record(record)
        if record.get("op") not in (None, problem.op):
            raise AutotuneError(
                f"op is {record['op']!r}, but the other fields describe {problem.op}"
            )
        return problem

    @property
    def extended(self) -> bool:
        return self.precision == "extended"

    @property
    def gated(self) -> bool:
        return self.epilogue.activation in GLU_GATES

    @property
    def plain(self) -> bool:
        """Whether this is one product with nothing before or after it."""
        return not (self.group or self.epilogue.steps or self.norm)

    @property
    def bare(self) -> "Matmul":
        """The product by one weight of N columns, with nothing before or after it."""
        return replace(self, group=(), epilogue=Epilogue(), norm=None, unit_offset=False)

    @property
    def op(self) -> str:
        if self.extended:
            return "extended_matmul"
        if self.plain:
            return "quantized_matmul" if self.quantization else "matmul"
        one_addend = self.epilogue.steps in (("bias",), ("residual",))
        alone = not (self.group or self.quantization or self.norm)
        return "addmm" if one_addend and alone else "linear"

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
    def size_range(self) -> tuple[int, int]:
        """Each M up to 16 has a kernel of its own, and then each octave."""
        return (self.m, self.m) if self.m <= LARGEST_EXACT_M else octave(self.m)

    @property
    def key(self) -> str:
        packing = self.quantization
        fields = (
            f"{self.batch}x{self.size_range[1]}x{self.n}x{self.k}",
            self.dtype,
            self.layout,
            f"{packing.mode}:{packing.bits}:{packing.group_size}" if packing else "",
            "+".join(self.epilogue.steps),
            "+".join(map(str, self.group)),
            self.precision,
        )
        norm = self.norm and f"norm:{self.norm!r}", self.unit_offset and "unit_offset:True"
        return "/".join((*fields, *(each for each in norm if each)))

    @property
    def region(self) -> str:
        return classify(self.m, self.n, self.k).value

    @property
    def features(self) -> frozenset[str]:
        own = self.epilogue.activation, "norm" if self.norm else None
        return (FEATURES | {RELU2}).intersection(own)

    @property
    def parts(self) -> tuple["Matmul", ...]:
        """The product of each weight, as MLX would launch it."""
        if self.op != "linear":
            return ()
        epilogue = Epilogue(bias=self.epilogue.bias and self.quantization is None)
        return tuple(replace(self.bare, n=n, epilogue=epilogue) for n in self.widths)

    @property
    def backward(self) -> "Matmul | None":
        if self.op not in ("matmul", "addmm", "quantized_matmul") or self.layout[0] == "t":
            return None
        layout = "nn" if self.layout == "nt" else "nt"
        return Matmul(self.m, self.k, self.n, self.dtype, layout, self.quantization, self.batch)

    @property
    def traceable(self) -> bool:
        """False for an extended product, whose stock call runs in NumPy."""
        return not self.extended

    def distance(self, other: Problem) -> float:
        """Compare sizes within one format and layout. An epilogue hardly changes the best tile."""
        if not isinstance(other, Matmul) or other._storage != self._storage:
            return inf
        sizes = ((self.m, other.m, 1), (self.n, other.n, 2), (self.k, other.k, 2))
        return sum(weight * abs(log2(a / b)) for a, b, weight in sizes)

    @property
    def _storage(self) -> tuple[object, ...]:
        return self.item_bytes, self.layout, self.quantization, self.precision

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
        columns = self.n // 2 if self.gated else self.n * (1 + self.epilogue.residual)
        return self.weight_bytes + self.batch * self.m * (self.k + columns) * self.item_bytes

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def tuning_bytes(self) -> int:
        # Random values are drawn in float32 from as many random bits; outputs are compared in it.
        piece = sum(min(self.batch * self.k * width, DRAWN_ELEMENTS) for width in self.widths)
        drawn = 10 * piece + self.batch * self.m * (10 * self.k + 16 * self.n)
        # Verifying makes a misaligned copy of the weights, which a kernel may copy again.
        return drawn * (1 + self.extended) + 2 * self.weight_bytes

    @property
    def kind(self) -> str:
        storage = (
            self.dtype,
            self.layout,
            self.quantization,
            self.batch > 1 and f"batch={self.batch}",
        )
        before = words(*self.group, between="+"), norm_text(self)
        return words(*storage, *before, *self.epilogue.steps, "extended" * self.extended)
