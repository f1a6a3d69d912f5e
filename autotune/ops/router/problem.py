"""The frozen value that says how a router picks its experts."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from itertools import takewhile
from math import inf
from typing import Any, ClassVar, Self

from autotune.errors import AutotuneError
from autotune.ops.formats import ITEM_BYTES, Quantization, packing_from_record
from autotune.ops.matmul.problem import Epilogue, Matmul
from autotune.ops.problem import Problem, Record, check_choice, check_size, octave

# What makes gates of all the logits: nothing, a softmax, or a sigmoid in float32.
GATINGS = ("plain", "softmax", "sigmoid")
# What is done to the chosen gates: nothing, a division by their sum, or a softmax.
SCORINGS = ("plain", "normalized", "softmax")
# Up to here the launch sets the time, so one entry serves every step.
_LAUNCH_BOUND_TOKENS = 64
# With more, stock's product is a tiled kernel, which takes a minute to compile on CUDA.
_FEW_TOKENS = 4


@dataclass(frozen=True, slots=True)
class Router(Problem):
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
            RMSNorm first. `quantization`, `bias` and the epsilon `norm` then describe it.
    """

    operation: ClassVar[str] = "router"
    size_field: ClassVar[str] = "tokens"

    tokens: int
    experts: int
    top_k: int
    dtype: str = "bfloat16"
    scoring: str = "plain"
    largest_first: bool = False
    gating: str = "plain"
    groups: int = 1
    dropped: int = 0
    guard: float = 0.0
    factor: float = 1.0
    k: int = 0
    quantization: Quantization | None = None
    bias: bool = False
    norm: float | None = None

    def __post_init__(self) -> None:
        for name in ("tokens", "experts", "top_k", "groups"):
            check_size(name, getattr(self, name))
        check_choice("dtype", self.dtype, ITEM_BYTES)
        check_choice("scoring", self.scoring, SCORINGS)
        check_choice("largest_first flag", self.largest_first, (False, True))
        check_choice("gating", self.gating, GATINGS)
        check_choice("bias flag", self.bias, (False, True))
        if self.top_k > self.experts:
            raise AutotuneError(f"top_k must be at most {self.experts}, not {self.top_k}")
        for name, value in (("guard", self.guard), ("factor", self.factor)):
            if type(value) is not float or not 0 <= value < inf:
                raise AutotuneError(f"{name} must be a float of 0.0 or more, not {value!r:.80}")
        if self.guard and self.scoring != "normalized":
            raise AutotuneError("a guard needs normalized scoring")
        self._check_groups()
        self._check_product()

    def _check_groups(self) -> None:
        if type(self.dropped) is not int or not 0 <= self.dropped < self.groups:
            raise AutotuneError(f"dropped must be from 0 to {self.groups - 1}, one under groups")
        even = self.experts % self.groups == 0 and self.experts > self.groups
        if self.groups > 1 and not (even and self.corrected and self.dropped):
            raise AutotuneError("groups need sigmoid gating, equal sizes over 1, and one dropped")

    def _check_product(self) -> None:
        if type(self.k) is int and not (self.k or self.quantization or self.bias or self.norm):
            return
        if replace(self.product, norm=self.norm).norm is None:
            raise AutotuneError("a router's product needs a norm")

    def to_record(self) -> Record:
        """From `gating` on, a field is left out where it has its default."""
        named = {name: getattr(self, name) for name in _DEFAULTS}
        given = {n: value for n, value in named.items() if n in _ALWAYS or value != _DEFAULTS[n]}
        return {"op": self.op, **given, **(self.quantization.keywords if self.quantization else {})}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        given = {name: record[name] for name in _DEFAULTS if name in record}
        needed: Record = dict.fromkeys(("tokens", "experts", "top_k"))
        return cls(**needed | given, quantization=packing_from_record(record))

    @property
    def corrected(self) -> bool:
        return self.gating == "sigmoid"

    @property
    def score_dtype(self) -> str:
        return "float32" if self.corrected else self.dtype

    @property
    def product(self) -> Matmul:
        """What gives the logits from the normed rows, if there is a `k`."""
        sizes = (self.tokens, self.experts, self.k)
        return Matmul(*sizes, self.dtype, "nt", self.quantization, epilogue=Epilogue(self.bias))

    @property
    def choice(self) -> "Router":
        """The same router, given its logits."""
        return replace(self, k=0, quantization=None, bias=False, norm=None)

    @property
    def parts(self) -> tuple[Problem, ...]:
        return (*(self.product.parts or [self.product]), self.choice) if self.k else ()

    @property
    def features(self) -> frozenset[str]:
        return frozenset({"product"} if self.k else ())

    @property
    def size_range(self) -> tuple[int, int]:
        few = _FEW_TOKENS if self.k else _LAUNCH_BOUND_TOKENS
        return (1, few) if self.tokens <= few else octave(self.tokens)

    @property
    def step_tokens(self) -> int:
        """Its entry serves the smallest step of its range too, and that is the most urgent."""
        return self.size_range[0]

    @property
    def key(self) -> str:
        record = self.compiled.to_record()
        always = [str(record.pop(name)) for name in ("op", *_ALWAYS)]
        return "/".join([*always, *(f"{name}:{value}" for name, value in record.items())])

    @property
    def shape(self) -> str:
        return f"{self.tokens}x{self.experts}" + f"x{self.k}" * bool(self.k)

    @property
    def kind(self) -> str:
        words = [
            f"router top-{self.top_k} {self.dtype}",
            str(self.quantization or ""),
            f"norm={self.norm:g}" if self.norm else "",
            "bias" * self.bias,
            f"{self.gating}-gated" * (self.gating != "plain"),
            f"groups={self.groups - self.dropped}/{self.groups}" * (self.groups > 1),
            self.scoring,
            f"guard={self.guard:g}" * bool(self.guard),
            f"factor={self.factor:g}" * (self.factor != 1),
            "largest-first" * self.largest_first,
        ]
        return " ".join(filter(None, words))

    @property
    def region(self) -> str:
        return "elementwise"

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
        """Never 0, since timing divides by this."""
        return self.product.weight_bytes if self.k else 1

    @property
    def tuning_bytes(self) -> int:
        return self.product.tuning_bytes if self.k else 8 * self.moved_bytes


_DEFAULTS = {field.name: field.default for field in fields(Router) if field.name != "quantization"}
_ALWAYS = tuple(takewhile(lambda name: name != "gating", _DEFAULTS))
