"""Declares the sampling filters' arrays, their stock form, and which tokens they must keep."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from autotune.backends.backend import Backend
from autotune.errors import AutotuneError
from autotune.ops import accuracy
from autotune.ops.accuracy import Matrix, WrongResult, to_float64
from autotune.ops.arrays import NOT_ARRAYS, Array, Random, Signature
from autotune.ops.formats import DTYPE_NAMES
from autotune.ops.operation import Bound, Call, Function, Operation, ProblemCall
from autotune.ops.sampling.problem import Sampling

# How far rounding may move top-p's sum, as a share of the row's whole probability.
MASS_TOLERANCE = 1e-5


class Operands(NamedTuple):
    """`logprobs` is (..., vocabulary), as the output is. The rest are the problem's settings."""

    logprobs: mx.array
    top_p: float
    min_p: float
    top_k: int

    @property
    def arrays(self) -> list[mx.array]:
        return [self.logprobs]


def _normalized(logits: mx.array, dtype: mx.Dtype) -> mx.array:
    logits = logits.astype(mx.float32)
    return (logits - mx.logsumexp(logits, axis=-1, keepdims=True)).astype(dtype)


def _draw(r: Random) -> mx.array:
    return _normalized(mx.random.normal(r.shape, scale=3.0, key=r.key), r.dtype)


def _declare(problem: Sampling) -> Operands:
    return Operands(Array(("*tokens", problem.vocabulary), problem.dtype, _draw), *problem.settings)


def _sorting_filters(x: mx.array, top_p: float, min_p: float, top_k: int) -> mx.array:
    """Filter as mlx-lm and mlx-vlm do, with one sort for top-p and another for top-k."""
    dropped = mx.array(-math.inf, x.dtype)
    if top_p:
        rising = mx.sort(x, axis=-1)
        masses = mx.exp(rising.astype(mx.float32))
        above = mx.cumsum(masses, axis=-1, reverse=True, inclusive=False)
        outside = above >= top_p * (above[..., :1] + masses[..., :1])
        least = mx.take_along_axis(rising, outside.sum(-1, keepdims=True), axis=-1)
        x = mx.where(x < least, dropped, x)
    if min_p:
        x = mx.where(x < x.max(-1, keepdims=True) + math.log(min_p), dropped, x)
    if 0 < top_k < x.shape[-1]:
        ranked = mx.argpartition(-x, top_k - 1, axis=-1)
        x = mx.put_along_axis(x, ranked[..., top_k:], dropped, axis=-1)
    return x


def _stock_call(problem: Sampling) -> Call:
    return lambda x: [_sorting_filters(x, *problem.settings)]


def _one_sort(problem: Sampling, backend: Backend) -> Call:
    """An entry serves any settings, so it must beat a sampler that has only one filter."""
    return lambda x: [_sorting_filters(x, 0 if problem.top_k else problem.top_p, 0, problem.top_k)]


def _verify(problem: Sampling, call: Operands, found: Sequence[mx.array]) -> float:
    """Raise unless exactly the right tokens are kept, unchanged. There is no error to return."""
    x = call.logprobs
    accuracy.check_shapes(found, [x.shape], x.dtype)
    lowest = x.max(-1) + (math.log(call.min_p) if call.min_p else -math.inf)
    given, kept = (each.reshape(-1, problem.vocabulary) for each in (x, found[0]))
    for index, least in enumerate(to_float64(lowest).reshape(-1)):
        _verify_row(to_float64(given[index]), to_float64(kept[index]), least, call)
    return 0.0


def _verify_row(row: Matrix, found: Matrix, lowest: float, call: Operands) -> None:
    """Check that the kept tokens lead the row, and that its cut is in the right place."""
    kept, finite = found != -np.inf, row != -np.inf
    if (found[kept] != row[kept]).any() or kept.any() != finite.any():
        raise WrongResult("a log-probability was changed, or none was kept")
    if not finite.any():
        return
    least, following = row[kept].min(), row[~kept].max(initial=-np.inf)
    if following > least or (np.diff(kept[row == least].astype(int)) > 0).any():
        raise WrongResult("a token was dropped ahead of a less likely or a later one")
    masses = np.exp(row - row.max())
    masses /= masses.sum()
    top_p, room = call.top_p or math.inf, (call.top_k or math.inf) - kept.sum()
    if room < 0 or least < lowest or masses[row > least].sum() >= top_p + MASS_TOLERANCE:
        raise WrongResult("too many tokens were kept")
    in_nucleus = following == least or masses[row > following].sum() < top_p - MASS_TOLERANCE
    if room > 0 and following > -np.inf and following >= lowest and in_nucleus:
        raise WrongResult("too few tokens were kept")


def _hard_cases(problem: Sampling, call: Operands) -> Iterator[tuple[str, Operands]]:
    """Yield rows that each filter in turn cuts, under the default settings."""
    x, places = call.logprobs, mx.arange(problem.vocabulary)
    logits = {
        "a few likely tokens": 2 * x,
        "one token as likely as all the others": mx.where(places == problem.vocabulary - 1, 0, x),
        "likely tokens side by side": mx.where(places < 40, x / 8 + 4, x),
        "many ties": mx.round(x),
        "equal tokens": mx.zeros_like(x),
        "most tokens masked": mx.where(places % 4099 < 2, x / 8, -math.inf),
    }
    for name, rows in logits.items():
        yield name, call._replace(logprobs=_normalized(rows, x.dtype))
    yield "logits of both signs", call._replace(logprobs=x - x.max(-1, keepdims=True) + 2)


def _bind(logprobs: Any, top_p: Any, min_p: Any, top_k: Any) -> Bound:
    return (logprobs,), ((top_p, min_p, top_k), logprobs.shape, logprobs.dtype)


def _read(logprobs: Any, *settings: Any) -> ProblemCall:
    if not isinstance(logprobs, mx.array):
        raise AutotuneError(NOT_ARRAYS)
    if not (logprobs.ndim and logprobs.size) or logprobs.dtype not in DTYPE_NAMES:
        raise AutotuneError("log-probabilities must be rows of floating-point numbers")
    vocabulary, dtype = logprobs.shape[-1], DTYPE_NAMES[logprobs.dtype]
    return Sampling(logprobs.size // vocabulary, vocabulary, dtype, *settings), [logprobs]


# No library has this one function. patching/samplers.py makes its calls from those of each filter.
FILTERS = Function("sampling filters", _bind, _read)

OPERATION = Operation(
    Sampling,
    Signature(_declare),
    _stock_call,
    _verify,
    (
        Sampling(1, 9001),
        Sampling(3, 1031, "float16", top_p=0.5, min_p=0, top_k=0),
        Sampling(2, 300, "float32", top_p=0, min_p=0.1, top_k=7),
    ),
    hard_cases=_hard_cases,
    program_call=_one_sort,
    rowwise=True,
)
