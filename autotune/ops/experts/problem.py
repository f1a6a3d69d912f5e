"""Describes a product of rows with the experts that they chose."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import inf, log2
from typing import Annotated, Any, ClassVar, Self

from autotune.errors import AutotuneError
from autotune.ops.experts import routing
from autotune.ops.fields import (
    OMIT_DEFAULT,
    Flag,
    Record,
    Size,
    SizeOrZero,
    check_size,
    one_of,
    unless,
)
from autotune.ops.formats import Dtype, Packing
from autotune.ops.matmul.problem import GLU_GATES as PLAIN_GLU_GATES
from autotune.ops.matmul.problem import RELU2, Epilogue, Matmul
from autotune.ops.matmul.regions import Region
from autotune.ops.problem import Problem, cdiv, words

# gpt-oss's gate, with both factors limited to 7: g * sigmoid(1.702 g) * (u + 1).
CLAMPED = "swiglu_clamped"
GLU_GATES = (*PLAIN_GLU_GATES, CLAMPED)
ACTIVATIONS = (*GLU_GATES, RELU2)
FEATURES = frozenset({"combine", "shared", *ACTIVATIONS})
# Up to this many rows for each expert, the time goes to reading weights.
_FEW_ROWS = 8
_MOST_ROUTINGS = 32
_USUAL_TOP_K = 8
# A wider dense MLP gains little from sharing a launch, and has a better kernel of its own.
_MOST_SHARED = 4
_OF_EXPERTS = "{} of experts"


@dataclass(frozen=True, slots=True)
class ExpertProduct(Problem):
    """M rows of K, each times the NxK weight of the expert that its index names.

    A choice is one token with one expert that it picked, so M is the tokens times the top-k. How
    M divides into the two is no part of the problem, and one winner serves every way.

    Attributes:
        sorted: Whether the caller promises that the indices ascend. Only the speed depends on it.
        bias: Whether each expert adds a length-N bias of its own.
        activation: A squared ReLU, or a gate, which joins two stacks that are each N wide.
        combine: The top-k, if each token's results are added up, times their scores. M is then
            the tokens. Otherwise 0.
        residual: Whether an MxN array is added to that sum.
        float32_scores: Whether the scores are float32, though the rows are narrower.
        layout: "nn" where each weight is KxN, as with `transpose=False` in a gradient.
        shared: How many experts every token passes through as well. They are one dense weight for
            each stack: so many times N wide before an activation, where their result is a second
            output, and so many times K deep before a weighted sum, to which it is added.
        shared_gate: Whether that result is first scaled by the sigmoid of a number for each token.
        fanout: The top-k, for shared experts before an activation. M is then the tokens.
        top_k: The choices of one token, or None if the call did not show them. It says how large a
            step runs the problem, and so how soon it is tuned. Only a workload keeps it.
    """

    operation: ClassVar[str] = "experts"
    size_field: ClassVar[str] = "m"
    recorded_last: ClassVar = ("quantization", "op")

    m: Size
    n: Size
    k: Size
    experts: Size
    dtype: Dtype = "bfloat16"
    quantization: Packing = None
    sorted: Flag = False
    bias: Flag = False
    activation: Annotated[str | None, unless(None, one_of(*ACTIVATIONS, label=_OF_EXPERTS))] = None
    combine: SizeOrZero = 0
    residual: Flag = False
    float32_scores: Annotated[Flag, OMIT_DEFAULT] = False
    layout: Annotated[str, one_of("nt", "nn", label=_OF_EXPERTS), OMIT_DEFAULT] = "nt"
    shared: Annotated[SizeOrZero, OMIT_DEFAULT] = 0
    shared_gate: Annotated[Flag, OMIT_DEFAULT] = False
    fanout: Annotated[SizeOrZero, OMIT_DEFAULT] = 0
    top_k: Annotated[int | None, unless(None, check_size)] = field(
        default=None, compare=False, repr=False
    )

    def check(self) -> None:
        if self.combine and (self.sorted or self.activation):
            raise AutotuneError("combine needs unsorted indices and no activation")
        if not self.combine and (self.residual or self.float32_scores):
            raise AutotuneError("an expert product takes a residual or scores only with combine")
        if not self.transpose and (self.steps or not self.quantization):
            raise AutotuneError("layout nn needs quantized weights, and nothing fused")
        if self.dtype == "float32":
            object.__setattr__(self, "float32_scores", False)
        # One expert's product checks the format.
        self.product(1)
        if self.shared or self.shared_gate or self.fanout:
            self._check_shared()

    def _check_shared(self) -> None:
        if not 1 <= self.shared <= _MOST_SHARED or self.sorted or self.bias:
            raise AutotuneError(f"shared must be 1 to {_MOST_SHARED}, unsorted and with no bias")
        first = self.fanout and self.activation not in (None, CLAMPED) and not self.shared_gate
        if not (first or (self.combine and not self.fanout)):
            raise AutotuneError(
                "shared experts need an activation and a fanout, or combine and any shared_gate"
            )

    def product(self, rows: int) -> Matmul:
        """Give one expert's product for so many rows. A clamped gate is described as SwiGLU."""
        activation = "swiglu" if self.activation == CLAMPED else self.activation
        return Matmul(
            rows,
            self.stacks * self.n,
            self.k,
            self.dtype,
            self.layout,
            self.quantization,
            epilogue=Epilogue(self.bias, activation, self.residual),
            group=(self.n, self.n) if self.stacks > 1 else (),
        )

    @property
    def shared_product(self) -> Matmul:
        """The product of the shared experts, if there are any."""
        one = self.product(self.m)
        if self.combine:
            return replace(one.bare, k=self.shared * self.k)
        return replace(one, n=self.shared * one.n, group=tuple(self.shared * n for n in one.group))

    def to_workload_row(self, calls: int) -> Record:
        row = Problem.to_workload_row(self, calls)
        return row | {"top_k": self.top_k} if self.top_k else row

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        problem = super(ExpertProduct, cls).from_record(record)
        if record.get("op") not in (None, problem.op):
            needs = "takes no" if problem.quantization else "needs"
            raise AutotuneError(f"{record['op']!s:.80} {needs} bits, group_size or mode")
        return problem

    @property
    def op(self) -> str:
        return "gather_qmm" if self.quantization else "gather_mm"

    @property
    def transpose(self) -> bool:
        """The argument of `mx.gather_qmm`."""
        return self.layout == "nt"

    @property
    def stacks(self) -> int:
        return 2 if self.activation in GLU_GATES else 1

    @property
    def score_dtype(self) -> str:
        return "float32" if self.float32_scores else self.dtype

    @property
    def choices(self) -> int:
        return self.m * (self.combine or self.fanout or 1)

    @property
    def output_rows(self) -> int:
        """The rows of its first output."""
        return self.m if self.combine else self.choices

    @property
    def rows_each(self) -> int:
        """The rows of one expert, if the routing is even."""
        return cdiv(self.choices, self.experts)

    @property
    def step_tokens(self) -> int:
        return cdiv(self.choices, self.combine or self.fanout or self.top_k or _USUAL_TOP_K)

    @property
    def steps(self) -> tuple[str, ...]:
        """What follows the product, in order."""
        combine = f"combine={self.combine}" if self.combine else ""
        named: tuple[str | None, ...] = ("bias" * self.bias, self.activation, combine)
        named += ("float32_scores" * self.float32_scores, "residual" * self.residual)
        counts = {"fanout": self.fanout, "shared": self.shared}.items()
        named += (*(f"{name}={n}" for name, n in counts if n), "shared_gate" * self.shared_gate)
        return tuple(step for step in named if step)

    @property
    def key(self) -> str:
        packing = self.quantization
        fields = (
            f"{self.experts}x{self.size_range[1]}x{self.n}x{self.k}",
            self.dtype,
            f"{packing.mode}:{packing.bits}:{packing.group_size}" if packing else "",
            "sorted" * self.sorted,
            "+".join(self.steps),
        )
        return "/".join(fields if self.transpose else (*fields, "nn"))

    @property
    def shape(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def kind(self) -> str:
        storage = self.dtype, not self.transpose and "nn", self.quantization
        return words(f"experts={self.experts}", *storage, "sorted" * self.sorted, *self.steps)

    @property
    def region(self) -> str:
        return (Region.SKINNY if self.rows_each <= _FEW_ROWS else Region.STEEL).value

    @property
    def features(self) -> frozenset[str]:
        own = self.activation, self.combine and "combine", self.shared and "shared"
        return FEATURES.intersection(own)

    @property
    def parts(self) -> tuple[Problem, ...]:
        """The bare product of each stack, and then of each shared weight."""
        shared = (self.shared_product.parts or [self.shared_product]) if self.shared else ()
        return (*[self.bare] * self.stacks, *shared) if self.steps else ()

    @property
    def bare(self) -> "ExpertProduct":
        """The product of one stack, with nothing after it."""
        sizes = self.choices, self.n, self.k, self.experts
        storage = self.dtype, self.quantization, self.sorted
        top_k = self.combine or self.fanout or self.top_k
        return ExpertProduct(*sizes, *storage, layout=self.layout, top_k=top_k)

    @property
    def backward(self) -> "ExpertProduct | None":
        """The gradient's problem, for sorted choices only: others share rows, and need a sum."""
        if self.steps or not (self.sorted and self.quantization):
            return None
        return replace(self, n=self.k, k=self.n, layout="nn" if self.transpose else "nt")

    @property
    def flops(self) -> int:
        return (self.choices + self.m * self.shared) * self.product(1).flops

    @property
    def weight_bytes(self) -> int:
        return (self.experts + self.shared) * self.product(1).weight_bytes

    @property
    def moved_bytes(self) -> int:
        """The bytes of the rows, and of those experts that are chosen."""
        one = self.product(1)
        items = self.choices * self.k + self.output_rows * self.n * (1 + self.residual)
        touched = routing.touched(self.choices, self.experts) + self.shared
        return round(touched * one.weight_bytes) + items * one.item_bytes

    @property
    def variants(self) -> int:
        """Enough routings, half of them skewed, for a timed chain to go through every expert."""
        needed = self.experts / routing.touched(self.choices, self.experts)
        return min(2 * max(1, round(needed / 2)), _MOST_ROUTINGS)

    @property
    def tuning_bytes(self) -> int:
        rows = self.choices * (10 * self.k + 16 * self.stacks * self.n)
        return self.weight_bytes + rows + self.product(1).tuning_bytes

    def distance(self, other: Problem) -> float:
        """Compare sizes, above all the rows that each expert gets, which decide the best tile."""
        if not isinstance(other, ExpertProduct) or other._storage != self._storage:
            return inf
        more = self.experts / other.experts
        ratios = self.output_rows / other.output_rows / more, more
        return sum(abs(log2(ratio)) for ratio in (*ratios, self.n / other.n, self.k / other.k))

    @property
    def _storage(self) -> tuple[object, ...]:
        return self.dtype == "float32", self.quantization, bool(self.combine), self.layout
