"""Reads each call of a product as a problem, and looks it up. Dispatch and `explain` share this."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from autotune.dispatch.table import Choice, Table
from autotune.errors import AutotuneError
from autotune.ops.formats import Quantization
from autotune.ops.matmul import calls
from autotune.ops.matmul.operands import Operands, Weight
from autotune.ops.matmul.problem import Matmul


@dataclass(frozen=True, slots=True)
class Reading:
    """A call as it is understood.

    Attributes:
        problem: None when the call is of a kind that is never tuned.
        flip: Whether the weight is taken to be a transposed view of the stored matrix.
        ambiguous: Whether it is left to MLX because its layout would have to be guessed.
    """

    problem: Matmul | None
    choice: Choice
    flip: bool = False
    ambiguous: bool = False


Reader = Callable[..., Reading]


def attempt(reader: Reader, table: Table, *arguments: Any) -> Reading:
    """What `reader` makes of a call, with a refusal turned into the reason for falling back."""
    try:
        return reader(table, *arguments)
    except AutotuneError as error:
        return Reading(None, Choice(str(error)))


def exact(
    table: Table,
    operands: Operands,
    layout: str,
    packing: Quantization | None = None,
    activation: str | None = None,
) -> Reading:
    """A call whose layout is known."""
    problem = calls.read(operands, layout, packing, activation)
    return Reading(problem, table.choose(problem))


def stated(table: Table, a: Any, b: Any, c: Any, transposed: bool) -> Reading:
    """A dense call whose right operand is given as stored, with an addend `c` or None."""
    operands = Operands(a, (Weight(b),)) if c is None else calls.addmm_operands(c, a, b)
    return exact(table, operands, "nt" if transposed else "nn")


def matmul(table: Table, a: Any, b: Any, transpose_a: bool, transpose_b: bool) -> Reading:
    return _dense(table, Operands(a, (Weight(b),)), transpose_a, transpose_b)


def addmm(table: Table, c: Any, a: Any, b: Any, unit: bool, *transposes: bool) -> Reading:
    if not unit:
        raise AutotuneError("addmm is given an alpha or beta other than 1")
    return _dense(table, calls.addmm_operands(c, a, b), *transposes)


def quantized(
    table: Table, x: Any, weight: Weight, transpose: bool, group_size: Any, bits: Any, mode: Any
) -> Reading:
    if not isinstance(transpose, bool):
        raise AutotuneError("transpose is not a bool")
    packing = Quantization.of(bits, group_size, mode)
    return exact(table, Operands(x, (weight,)), "nt" if transpose else "nn", packing)


def _dense(table: Table, operands: Operands, transpose_a: bool, transpose_b: bool) -> Reading:
    first = "t" if transpose_a else "n"
    if transpose_b:
        return exact(table, operands, first + "t")
    # Python cannot see whether b is row-major or a transposed view, so the table decides.
    plain = exact(table, operands, first + "n")
    assert plain.problem is not None
    problem = replace(plain.problem, layout=first + "t")
    viewed = Reading(problem, table.choose(problem), flip=True)
    if plain.choice.winner and viewed.choice.winner:
        reason = "both layouts of b are tuned, and only transpose_b=True can tell which it has"
        return Reading(plain.problem, Choice(reason), ambiguous=True)
    if plain.choice.winner:
        return _noting(plain, "b is assumed to be row-major, the one layout tuned")
    if viewed.choice.winner:
        return _noting(viewed, "b is assumed to be a transposed view, the one layout tuned")
    # Untuned, it is counted as `x @ w.T`: that is how models hold their weights.
    return viewed


def _noting(reading: Reading, note: str) -> Reading:
    choice = replace(reading.choice, reason=f"{reading.choice.reason}; {note}")
    return replace(reading, choice=choice)
