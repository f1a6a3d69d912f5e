"""Computes what both mixers share, in stock MLX and in float64, and checks a kernel's results."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from autotune.ops import accuracy
from autotune.ops.accuracy import Matrix, WrongResult, to_float64
from autotune.ops.mixer import SIGNATURE, Mixer, Operands, output_forms
from autotune.ops.operation import Call, Operation


class Tokens(NamedTuple):
    """What a recurrence is given, in MLX's arrays or NumPy's.

    Attributes:
        q, k, v: The convolutions' results, as (batch, tokens, heads, size).
        z, a, b: As they were projected, (batch, tokens, width). Mamba-2 has no `b`.
        mask: (batch, tokens), false for padding; in MLX, None if there is none.
    """

    q: Any
    k: Any
    v: Any
    z: Any
    a: Any
    b: Any
    mask: Any


# From a problem, its operands and its tokens to the output and the new state.
Recurrence = Callable[[Any, Any, Tokens], Sequence[Any]]


def _tokens(problem: Mixer, projected: Any, convolved: Any, mask: Any) -> Tokens:
    def heads(letter: str, size: int) -> Any:
        found = problem.take(convolved, letter, convolved=True)
        return found.reshape(*found.shape[:2], -1, size)

    sizes = problem.key_size, problem.key_size, problem.value_size
    others = (problem.take(projected, each) if each in problem.letters else None for each in "zab")
    return Tokens._make([*map(heads, "qkv", sizes), *others, mask])


def stock_call(problem: Mixer, recurrence: Recurrence, padded: bool = True) -> Call:
    """Write a mixer as mlx-lm's models do. Unless `padded`, no token may be padding."""

    def call(*arrays: mx.array) -> list[mx.array]:
        given, mask = SIGNATURE.unflatten(problem, arrays), None
        if padded and given.padding.size:
            mask = mx.arange(given.projected[0].shape[1]) >= given.padding[:, None]
        convolved, histories = [], []
        for index, group in enumerate(problem.convolutions.split("+")):
            x = _channels(problem, given.projected, group)
            x = x if mask is None else mx.where(mask[..., None], x, 0)
            window = mx.concatenate([given.histories[index], x], axis=1)
            y = _convolved(problem, window, given.filters[index])
            y = y + given.biases[index] if problem.conv_bias else y
            convolved.append(y * mx.sigmoid(y))
            histories.append(window[:, 1 - problem.taps :])
        tokens = _tokens(problem, given.projected, convolved, mask)
        return [*recurrence(problem, given, tokens), *histories]

    return call


def _convolved(problem: Mixer, window: mx.array, weight: mx.array) -> mx.array:
    if not problem.taps_first:
        return mx.conv1d(window, weight, groups=window.shape[-1])
    spans = (window[:, t : t + problem.taps] for t in range(window.shape[1] - problem.taps + 1))
    return mx.stack([(span * weight).sum(1) for span in spans], 1).astype(window.dtype)


def _channels(problem: Mixer, projected: Sequence[mx.array], group: str) -> mx.array:
    """Gather a convolution's inputs. As in a model, those that lie together are not copied."""
    if group in problem.projections and not problem.interleaved:
        index, _, start, _ = problem.columns(group[0])
        return projected[index][..., start : start + problem.count(group)]
    return mx.concatenate([problem.take(projected, letter) for letter in group], axis=-1)


def sigmoid(x: Matrix) -> Matrix:
    found: Matrix = np.exp(-np.logaddexp(-x, 0))
    return found


def normed(x: Matrix, epsilon: float) -> Matrix:
    found: Matrix = x / np.sqrt(np.mean(x**2, -1, keepdims=True) + epsilon)
    return found


def _verify(
    problem: Mixer, call: Operands, found: Sequence[mx.array], recurrence: Recurrence
) -> float:
    shapes, dtypes = output_forms(problem, call)
    accuracy.check_shapes(found, shapes, *dtypes)
    # NumPy reads copies: on CUDA it would move arrays that are still to be timed to unified memory.
    ours, arrays = ([to_float64(array + 0) for array in each] for each in (found, call.arrays))
    given: Any = SIGNATURE.unflatten(problem, arrays)
    batch, length, _ = shapes[0]
    mask = np.arange(length) >= (given.padding if call.padding.size else np.zeros(batch))[:, None]
    convolved = []
    for index, group in enumerate(problem.convolutions.split("+")):
        x = np.concatenate([problem.take(given.projected, letter) for letter in group], -1)
        window = np.concatenate([given.histories[index], np.where(mask[..., None], x, 0)], 1)
        if not np.array_equal(ours[2 + index], window[:, length:]):
            raise WrongResult("a history does not hold its convolution's last inputs")
        spans = np.lib.stride_tricks.sliding_window_view(window, problem.taps, axis=1)
        weight = given.filters[index]
        y = (spans * (weight.T if problem.taps_first else weight[..., 0])).sum(-1)
        y = y + given.biases[index] if problem.conv_bias else y
        convolved.append(y * sigmoid(y))
    tokens = _tokens(problem, given.projected, convolved, mask)
    sharing = problem.value_heads // problem.key_heads
    tokens = tokens._replace(q=tokens.q.repeat(sharing, 2), k=tokens.k.repeat(sharing, 2))
    pairs = zip(ours[:2], recurrence(problem, given, tokens), strict=True)
    return max(accuracy.check_values(*pair, accuracy.LIMITS[problem.dtype]) for pair in pairs)


def _hard_cases(problem: Mixer, call: Operands) -> Iterator[tuple[str, Operands]]:
    """Yield calls that share the problem's entry, and that ordinary operands would not try."""
    other = replace(problem, batch=3) if problem.batch > 1 else problem
    padded = SIGNATURE.random(other, 1)
    counts = [(problem.tokens + 1) // 2, -7, 2 * problem.tokens][: other.batch]
    yield "padding", padded._replace(padding=mx.array(counts))
    names = list(problem.small_weights)
    for some in (names[::2], names[1::2]):
        wide = {name: getattr(call, name).astype(mx.float32) for name in some}
        yield f"{' and '.join(some)} in float32", call._replace(**wide)
    # Softplus overflows if it is written plainly. Smaller inputs keep the output within float16.
    extreme = mx.where(call.dt_bias > -3, 100, -100).astype(call.dt_bias.dtype)
    unpadded = _fainter(call, 2)._replace(dt_bias=extreme, padding=mx.array([], mx.int32))
    yield "decays of 0 and 1, and no padding", unpadded
    yield "rows that an epsilon outweighs", _fainter(call, 1024)._replace(state=call.state / 64)


def _fainter(call: Operands, factor: int) -> Operands:
    filters, biases = (tuple(a / factor for a in each) for each in (call.filters, call.biases))
    return call._replace(filters=filters, biases=biases)


def operation(
    kind: type[Mixer],
    in_stock: Recurrence,
    in_float64: Recurrence,
    examples: tuple[Mixer, ...],
    **more: Any,
) -> Operation[Any, Operands]:
    """Gather a mixer's operation from its recurrence.

    In float64, the recurrence is given a query and a key for each value head.
    """
    return Operation(
        kind,
        SIGNATURE,
        lambda problem: stock_call(problem, in_stock),
        lambda problem, call, found: _verify(problem, call, found, in_float64),
        examples,
        _hard_cases,
        # Most steps have no mask, and mlx-lm is quicker without one.
        program_call=lambda problem, backend: stock_call(problem, in_stock, padded=False),
        **more,
    )
