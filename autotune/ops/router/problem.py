"""Describes how a router picks its experts."""

from dataclasses import dataclass, replace
from math import inf
from typing import Annotated, Any, ClassVar

from autotune.errors import AutotuneError
from autotune.ops.fields import (
    OMIT_DEFAULT,
    EpsilonOrNone,
    Flag,
    Size,
    SizeOrZero,
    one_of,
    such_that,
)
from autotune.ops.formats import ITEM_BYTES, Dtype, Packing
from autotune.ops.matmul.problem import Epilogue, Matmul
from autotune.ops.norm import UnitOffset, check_norm, norm_text
from autotune.ops.problem import LaunchBound, Problem, words

# What makes gates of all the logits: nothing, a softmax, or a sigmoid in float32.
GATINGS = ("plain", "softmax", "sigmoid")
# What is done to the chosen gates: nothing, a division by their sum, or a softmax.
SCORINGS = ("plain", "normalized", "softmax")
FEATURES = frozenset({"product", "scaled", "shared_gate"})
# Up to here the launch sets the time, so one entry serves every step.
_LAUNCH_BOUND_TOKENS = 64
# With more, stock's product is a tiled kernel, which takes a minute to compile on CUDA.
_FEW_TOKENS = 4
_check_float = such_that(lambda v: type(v) is float and 0 <= v < inf, "a float of 0.0 or more")


@dataclass(frozen=True, slots=True)
class Router(LaunchBound):
    """Each token's `top_k` largest gates: their places, and their values as scores.

    Attributes:
        largest_first: Whether the model partitions the negated gates and takes the first. Of equal
            gates it then gets the lowest places, and otherwise the highest.
        gating: With "sigmoid", as in DeepSeek and GLM, a correction for each expert is added
            to the gates for choosing only, and the scores are float32.
        groups, dropped: The experts form so many groups, each ranked by the sum of its two
            largest. In the `dropped` lowest, every corrected gate counts as zero.
        guard: What is added to the sum that normalizes the scores.
        factor: What the scores are multiplied by at the end.
        k: If not 0, the logits are a product with rows of this length, which pass through an
            RMSNorm first. `quantization`, `bias`, the epsilon `norm` and `unit_offset` then
            describe it.
        scaled: Whether each score is then multiplied by a number of its expert's own.
        shared_gate: Whether the normed rows also meet a weight of one row, as a further output.
    """

    operation: ClassVar[str] = "router"
    recorded_last: ClassVar = ("quantization",)

    experts: Size
    top_k: Size
    dtype: Dtype = "bfloat16"
    scoring: Annotated[str, one_of(*SCORINGS)] = "plain"
    largest_first: Flag = False
    gating: Annotated[str, one_of(*GATINGS), OMIT_DEFAULT] = "plain"
    groups: Annotated[Size, OMIT_DEFAULT] = 1
    dropped: Annotated[SizeOrZero, OMIT_DEFAULT] = 0
    guard: Annotated[float, _check_float, OMIT_DEFAULT] = 0.0
    factor: Annotated[float, _check_float, OMIT_DEFAULT] = 1.0
    k: Annotated[SizeOrZero, OMIT_DEFAULT] = 0
    quantization: Annotated[Packing, OMIT_DEFAULT] = None
    bias: Annotated[Flag, OMIT_DEFAULT] = False
    norm: Annotated[EpsilonOrNone, OMIT_DEFAULT] = None
    unit_offset: UnitOffset = False
    scaled: Annotated[Flag, OMIT_DEFAULT] = False
    shared_gate: Annotated[Flag, OMIT_DEFAULT] = False

    def check(self) -> None:
        check_norm(self)
        if self.top_k > self.experts:
            raise AutotuneError(f"top_k must be at most {self.experts}, not {self.top_k}")
        if self.guard and self.scoring != "normalized":
            raise AutotuneError("a guard needs normalized scoring")
        if self.dropped >= self.groups:
            raise AutotuneError(f"dropped must be from 0 to {self.groups - 1}, one under groups")
        even = self.experts % self.groups == 0 and self.experts > self.groups
        if self.groups > 1 and not (even and self.corrected and self.dropped):
            raise AutotuneError("groups need sigmoid gating, equal sizes over 1, and one dropped")
        if self.scaled and self.corrected:
            raise AutotuneError("sigmoid gating takes no scales for its experts")
        multiplies = self.k or self.quantization or self.bias or self.norm or self.shared_gate
        if multiplies and not self.normed_product.norm:
            raise AutotuneError("a router's product needs a norm")

    @property
    def corrected(self) -> bool:
        return self.gating == "sigmoid"

    @property
    def score_dtype(self) -> str:
        return "float32" if self.corrected else self.dtype

    @property
    def product(self) -> Matmul:
        """The product that gives the logits from the normed rows, if there is a `k`."""
        sizes = self.tokens, self.experts + self.shared_gate, self.k
        group, epilogue = (self.experts, 1) if self.shared_gate else (), Epilogue(self.bias)
        return Matmul(*sizes, self.dtype, "nt", self.quantization, 1, epilogue, group)

    @property
    def normed_product(self) -> Matmul:
        return replace(self.product, norm=self.norm, unit_offset=self.unit_offset)

    @property
    def choice(self) -> "Router":
        """The same router, given its logits."""
        flags: dict[str, Any] = dict.fromkeys(("bias", "unit_offset", "shared_gate"), False)
        return replace(self, k=0, quantization=None, norm=None, **flags)

    @property
    def parts(self) -> tuple[Problem, ...]:
        return (*(self.product.parts or [self.product]), self.choice) if self.k else ()

    @property
    def features(self) -> frozenset[str]:
        own = self.k and "product", self.scaled and "scaled", self.shared_gate and "shared_gate"
        return FEATURES.intersection(own)

    @property
    def few_tokens(self) -> int:
        return _FEW_TOKENS if self.k else _LAUNCH_BOUND_TOKENS

    @property
    def shape(self) -> str:
        return f"{self.tokens}x{self.experts}" + f"x{self.k}" * bool(self.k)

    @property
    def kind(self) -> str:
        return words(
            f"router top-{self.top_k} {self.dtype}",
            self.quantization,
            norm_text(self),
            "bias" * self.bias,
            self.gating != "plain" and f"{self.gating}-gated",
            self.groups > 1 and f"groups={self.groups - self.dropped}/{self.groups}",
            self.scoring,
            self.guard and f"guard={self.guard:g}",
            self.factor != 1 and f"factor={self.factor:g}",
            "largest-first" * self.largest_first,
            "scaled" * self.scaled,
            "shared-gate" * self.shared_gate,
        )

    @property
    def flops(self) -> int:
        return self.tokens * self.experts * (1 + 2 * self.k)

    @property
    def moved_bytes(self) -> int:
        chosen = self.tokens * self.top_k * (4 + ITEM_BYTES[self.score_dtype])
        if self.k:
            return chosen + self.product.moved_bytes
        return chosen + self.tokens * self.experts * ITEM_BYTES[self.dtype]

    @property
    def weight_bytes(self) -> int:
        """The product's weight. With none it is 1, since timing divides by this."""
        return self.product.weight_bytes if self.k else 1

    @property
    def tuning_bytes(self) -> int:
        return self.product.tuning_bytes if self.k else 8 * self.moved_bytes
