"""Describes the gated delta rule over some tokens, or its gradients."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Self

import mlx.core as mx

from autotune.errors import AutotuneError
from autotune.ops.fields import LARGEST_SIZE, Flag, Size, one_of
from autotune.ops.formats import ITEM_BYTES, Dtype
from autotune.ops.problem import Problem, words

# The last range also serves every longer call. Any way of running the rule takes time in proportion
# to the tokens, and timing mlx-lm's loop over thousands of them would use up a budget.
_RANGES = ((1, 1), (2, 16), (17, 64), (65, 256))
_MOST_STEP_TOKENS = _RANGES[1][1]
# The drafts that are checked together, the sequences of a batch, and mlx-lm's chunk of a prompt.
_USUAL_DRAFTS, _USUAL_BATCH, _CHUNK = 4, 4, 2048
_LOOP_PASSES = 8


def token_range(tokens: int) -> tuple[int, int]:
    return next((each for each in _RANGES if tokens <= each[1]), _RANGES[-1])


@dataclass(frozen=True, slots=True)
class GatedDelta(Problem):
    """Each token decays a state, corrects it towards its value, and reads it with its query.

    The state is a float32 matrix of `value_size` by `key_size` for each value head.

    Attributes:
        tokens: Those of each of the `batch` sequences.
        gates: Whether a token decays a head's state by one factor, or by one for each key element.
        masked: Whether a mask says which tokens leave the state as it is.
        loop: Whether mlx-lm runs its loop though it has a kernel, as in training on Metal.
        gradient: Whether the result is the gradients of all six arrays.
    """

    operation: ClassVar[str] = "gated_delta"
    size_field: ClassVar[str] = "tokens"

    key_heads: Size
    value_heads: Size
    key_size: Size = 128
    value_size: Size = 128
    tokens: Size = 1
    batch: Size = 1
    dtype: Dtype = "bfloat16"
    gates: Annotated[str, one_of("scalar", "vector")] = "scalar"
    masked: Flag = False
    loop: Flag = False
    gradient: Flag = False

    def check(self) -> None:
        if self.value_heads % self.key_heads:
            raise AutotuneError(
                f"{self.value_heads} value heads cannot share {self.key_heads} key heads equally"
            )
        if self.gradient and (self.masked or self.loop):
            raise AutotuneError("a gradient is always the loop's, and is tuned without a mask")
        # MLX's kernels index with 32 bits.
        rows = self.batch * self.value_heads * max(self.tokens, self.value_size)
        if rows * max(self.key_size, self.value_size) > LARGEST_SIZE:
            raise AutotuneError(f"an array of the gated delta rule has over {LARGEST_SIZE} items")

    @property
    def size_range(self) -> tuple[int, int]:
        # The loop's gradient keeps every token's state, so training's ranges end sooner.
        training = self.loop or self.gradient
        return token_range(min(self.tokens, _RANGES[-2][1]) if training else self.tokens)

    @property
    def compiled(self) -> Self:
        """One entry serves all batches of several. With a mask, it serves one sequence too."""
        batch = _USUAL_BATCH if self.batch > 1 or self.masked else 1
        return replace(self, tokens=self.size_range[1], batch=batch)

    @property
    def as_recorded(self) -> Self:
        top = self.compiled
        return top.at(_USUAL_DRAFTS) if top.tokens == _MOST_STEP_TOKENS else top

    @property
    def step_tokens(self) -> int:
        """A prompt is as urgent in a batch as alone, and the last range stands for a chunk."""
        usual = self.as_recorded
        if self.tokens <= _MOST_STEP_TOKENS:
            return usual.batch * usual.tokens
        return _CHUNK if self.size_range == _RANGES[-1] else usual.tokens

    @property
    def backward(self) -> "GatedDelta | None":
        return None if self.masked or self.gradient else replace(self, loop=False, gradient=True)

    @property
    def traceable(self) -> bool:
        """Only a step is compiled when it is replayed. A prompt runs mlx-lm's Python as it is."""
        return self.tokens <= _MOST_STEP_TOKENS

    @property
    def shape(self) -> str:
        heads = f"{self.key_heads}/{self.value_heads} heads of {self.key_size}/{self.value_size}"
        batch = f"{self.batch}x" * (self.batch > 1)
        return f"{heads}, {batch}{self.tokens} token{'s' * (self.batch * self.tokens > 1)}"

    @property
    def kind(self) -> str:
        flags = (name for name in ("masked", "loop", "gradient") if getattr(self, name))
        return words("gated delta", self.dtype, "vector gates" * (self.gates == "vector"), *flags)

    @property
    def flops(self) -> int:
        """A token takes seven operations on each state element, and its gradient thrice that."""
        return 7 * self.weight_bytes // 4 * self.tokens * (3 if self.gradient else 1)

    @property
    def weight_bytes(self) -> int:
        return 4 * self.batch * self.value_heads * self.value_size * self.key_size

    @property
    def moved_bytes(self) -> int:
        items = self.key_heads * self.key_size + self.value_heads * self.value_size
        return 2 * (self.weight_bytes + self.batch * self.tokens * items * ITEM_BYTES[self.dtype])

    @property
    def cost(self) -> float:
        """Off Metal, and in training, mlx-lm's loop moves the state several times for a token."""
        loops = self.loop or self.gradient or not mx.metal.is_available()
        passes = _LOOP_PASSES * self.tokens if loops and self.tokens > _MOST_STEP_TOKENS else 0
        return super(GatedDelta, self).cost + passes * self.weight_bytes

    @property
    def tuning_bytes(self) -> int:
        return 8 * self.moved_bytes + 4 * self.gradient * self.tokens * self.weight_bytes
