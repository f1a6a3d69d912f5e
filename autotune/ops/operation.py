"""Gathers what one operation declares: its problem, its arrays, its stock call and its check."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import mlx.core as mx

from autotune.backends.backend import Backend
from autotune.backends.chips import Chip
from autotune.ops.arrays import Signature
from autotune.ops.problem import Problem

# Takes `Operands.arrays`, and returns the outputs.
Call = Callable[..., Sequence[mx.array]]


class Operands(Protocol):
    """The arrays of one call, under the operation's own names."""

    @property
    def arrays(self) -> list[mx.array]:
        """All of them, in a fixed order. A timed chain makes each call's first wait on the last."""


P = TypeVar("P", bound=Problem)
A = TypeVar("A", bound=Operands)


# A call's arrays as the program gave them: the activations, the weight, then any others or None.
Arrays = Sequence[Any]
Settings = tuple[Any, ...]
# A call's settings, and then the fewest shapes and dtypes that tell its problem from others.
Key = tuple[Any, ...]
Bound = tuple[Arrays, Key]
# A problem, and its `Operands.arrays`.
ProblemCall = tuple[Problem, Sequence[mx.array]]


@dataclass(frozen=True, eq=False)
class Function:
    """A function whose calls are an operation's problems. Dispatch knows no more of it than this.

    Attributes:
        name: Its full name, such as "mlx.core.matmul".
        bind: Has the function's signature, without `stream`. It runs at every call, so it checks
            nothing, and only gives the call's arrays and its `Key`. The settings are its other
            arguments.
        read: Takes those arrays and then those settings, checks them all, and gives the problem
            with its operands, cast as MLX would cast them. It raises `AutotuneError` with the
            reason if the call has none.
        ops: The `op` of the winners for which `patch()` replaces it; empty for any.
        is_view: For a weight that may be a transposed view. The last setting says whether it is
            one, and where that is None, this is asked with the weight and its layer or None.
        form: For shapes that change at every step, where a trace for each would not pay. It takes
            the arrays, and gives the same value only for calls that `read` would treat alike.
    """

    name: str
    bind: Callable[..., Bound]
    read: Callable[..., ProblemCall]
    ops: tuple[str, ...] = ()
    is_view: Callable[[Any, object], bool | None] | None = None
    form: Callable[[Arrays], object] | None = None


def unknown_layout(weight: Any, layer: object) -> None:
    """The `is_view` of a function that cannot tell. Dispatch assumes the layout that is tuned."""


@dataclass(frozen=True, slots=True)
class StockKernel:
    """The kernel that stock MLX picks for a problem.

    Attributes:
        tile: BM, BN and BK; None if the kernel has no tile or its tile is not established.
        padding: The share of the computed tile area that lies outside the output, from 0 to 1;
            None if the tile is not established.
        detail: One sentence for users.
    """

    name: str
    tile: tuple[int, int, int] | None
    padding: float | None
    detail: str

    @classmethod
    def untiled(cls, name: str, detail: str) -> "StockKernel":
        return cls(name, None, 0.0, detail)

    @classmethod
    def of_unknown_tile(cls, name: str, detail: str) -> "StockKernel":
        return cls(name, None, None, detail)


def _nothing(*arguments: Any) -> None:
    return None


def _no_time(problem: Any, backend: Backend) -> float:
    return 0.0


def _no_cases(problem: Any, operands: Any) -> tuple[()]:
    return ()


def _cotangent_and_weights(arrays: Arrays, cotangents: Arrays) -> Arrays:
    return [cotangents[0], *arrays[1:]]


@dataclass(frozen=True, eq=False)
class Operation(Generic[P, A]):
    """The module `operation` of a folder under `ops` exposes one of these as `OPERATION`.

    Attributes:
        problem: The class of its problems, which declares their fields.
        signature: The declaration of its arrays.
        stock_call: The problem in stock MLX, right for any operands: the fallback, and the rule
            for every transform.
        verify: The relative error of outputs against float64. It raises `WrongResult`.
        examples: Small, ragged problems for `selfcheck`, commonest first.
        hard_cases: More operands to verify a finalist on, by name, made from ordinary ones.
        ops: The values of its problems' `op`, if that is not just its name.
        program_call: What a program would run in a kernel's place, if that is not `stock_call`.
            It is only timed, and only on `inputs`, so it may assume what they hold.
        program_inputs: Random operands as a program has them, if the signature's are not.
        setup_us: A call's share of what stock does once for each new size, if a program seldom
            meets a size twice. It is added to stock's times, which are taken warm.
        assemble: A fused problem's call, from one call for each of its `parts`.
        stock_kernel: MLX's own choice on a back end, or on an Apple chip if one is given.
        cuda_warmup: A tiny problem for which MLX compiles the same slow kernel, if it does.
        functions: Where programs call it.
        backward_arrays: Those of a problem's `backward`, from its own and its cotangents. Any
            that the backward problem does not take come last.
        differentiable: Whether `stock_call` is known to have a gradient for every float array.
            If not, dispatch finds out by building each.
        rowwise: Whether it takes one array, and treats each row of it by itself. Under `vmap` its
            winner then gets all the rows at once.
    """

    problem: type[P]
    signature: Signature[P, A]
    stock_call: Callable[[P], Call]
    verify: Callable[[P, A, Sequence[mx.array]], float]
    examples: tuple[P, ...]
    hard_cases: Callable[[P, A], Iterable[tuple[str, A]]] = _no_cases
    ops: tuple[str, ...] = ()
    program_call: Callable[[P, Backend], Call] | None = None
    program_inputs: Callable[[P, int, A | None], A] | None = None
    setup_us: Callable[[P, Backend], float] = _no_time
    assemble: Callable[[P, Sequence[Call]], Call] | None = None
    stock_kernel: Callable[[P, Backend, Chip | None], StockKernel | None] = _nothing
    cuda_warmup: Callable[[P, Backend], P | None] = _nothing
    functions: tuple[Function, ...] = ()
    backward_arrays: Callable[[Arrays, Arrays], Arrays] = _cotangent_and_weights
    differentiable: bool = False
    rowwise: bool = False

    @property
    def name(self) -> str:
        """Its folder's name, which the store keeps."""
        return self.problem.operation

    def unflatten(self, problem: P, arrays: Sequence[mx.array]) -> A:
        return self.signature.unflatten(problem, arrays)

    def matches(self, problem: P, operands: A) -> bool:
        return self.signature.matches(problem, operands)

    def inputs(self, problem: P, seed: int, like: A | None = None) -> A:
        """Draw the operands that the problem is tuned on."""
        return (self.program_inputs or self.signature.random)(problem, seed, like)

    def baseline(self, problem: P, backend: Backend) -> Call:
        """Give the call that is timed as stock, and that a winner must beat."""
        return (
            self.program_call(problem, backend) if self.program_call else self.stock_call(problem)
        )
