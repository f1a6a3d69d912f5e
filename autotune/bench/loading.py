"""The model that is timed: its weights on the device, its text, and caches to start from."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import cycle, islice
from math import inf
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from autotune import backends
from autotune.errors import AutotuneError
from autotune.lm.verdicts import fingerprint
from autotune.ops.formats import Quantization
from autotune.workloads import caches, models
from autotune.workloads.caches import Cache

CACHED_TOKENS = 64
# More would make MLX compile its tiled kernels on CUDA, which takes a minute.
_FEW_TOKENS = 4
# Of the device's memory. The rest is for caches, and for making random weights.
_WEIGHTS_SHARE = 0.8

_TEXT = (
    "A lighthouse keeper on a northern island kept a log for forty years. Each evening she wrote "
    "down the wind, the ships that passed, and what she had mended that day. When the light was "
    "automated, a historian came to read the books, and found that they told a larger story than "
    "anyone had expected. The first volume begins in a winter of storms, and describes how the"
)


@dataclass(frozen=True, slots=True)
class LoadedModel:
    """A loaded model.

    Attributes:
        real: Whether its weights are its own, and not random.
        text: Tokens to prompt it with.
        spare_bytes: The device's memory that its weights leave.
    """

    model: Any
    real: bool
    text: tuple[int, ...]
    spare_bytes: int

    def tokens(self, count: int, start: int = 0) -> list[int]:
        return list(islice(cycle(self.text), start, start + count))

    @property
    def longest_context(self) -> int | None:
        """Positions that are learned, as GPT-2's are, end where their table does."""
        return getattr(getattr(self.model, "args", None), "n_positions", None)


def load(
    name: str,
    dtype: str | None,
    packing: Quantization | None,
    note: models.Note = lambda remark: None,
) -> LoadedModel:
    """The whole model, with a real text if it has its own weights and a tokenizer."""
    mx.random.seed(0)
    model, real = models.build(name, dtype, packing, note)
    needed, room = weight_bytes(model), backends.current().limits.memory_bytes
    if needed > room:
        raise AutotuneError(f"{name} needs {needed / 1e9:.1f} GB, and there are {room / 1e9:.1f}")
    _evaluate(model, inf)
    text = _encoded(name) if real else None
    return LoadedModel(model, real, text or _random_text(model), room - needed)


def load_to_race(
    name: str, dtype: str | None, packing: Quantization | None, deadline: float, note: models.Note
) -> LoadedModel:
    """The model, or as many of its layers as fit. `deadline` is on `time.monotonic`."""
    mx.random.seed(0)
    model, real = models.build(name, dtype, packing)
    room = backends.current().limits.memory_bytes
    if weight_bytes(model) > room * _WEIGHTS_SHARE:
        whole = len(model.layers)
        model, real = shortened(model, name, packing, room * _WEIGHTS_SHARE), False
        note(f"{name} is raced with {len(model.layers)} of its {whole} layers, to fit in memory")
    _evaluate(model, deadline)
    return LoadedModel(model, real, _random_text(model), room - weight_bytes(model))


def weight_bytes(module: Any) -> int:
    return sum(weight.nbytes for _, weight in tree_flatten(module.parameters()))


def shortened(model: Any, name: str, packing: Quantization | None, room: float) -> Any:
    """As many layers as `room` bytes hold, with random weights. It must have one of each kind."""
    spare, count = room - weight_bytes(model), len(model.layers)
    while spare < 0 and count > 1:
        count -= 1
        spare += weight_bytes(model.layers[count])
    if spare >= 0:
        weights = (weight for _, weight in tree_flatten(model.parameters()))
        floats = (weight for weight in weights if mx.issubdtype(weight.dtype, mx.floating))
        dtype = str(max(floats, key=lambda weight: weight.size).dtype)
        short, _ = models.build(name, dtype, packing, layers=(count, len(model.layers)))
        if len(short.layers) != count:
            raise AutotuneError(f"{name} does not fit, and cannot be built with fewer layers")
        if fingerprint(short) == fingerprint(model) and weight_bytes(short) <= room:
            return short
    raise AutotuneError(f"one layer of each kind does not fit in {room / 1e9:.1f} GB")


def _evaluate(model: Any, deadline: float) -> None:
    # One at a time, since each may pass through float32 on its strategy to four bits.
    with failing_plainly():
        for _, weight in tree_flatten(model.parameters()):
            if time.monotonic() > deadline:
                raise AutotuneError("the budget ran out while it was loading")
            mx.eval(weight)
    mx.clear_cache()


@contextmanager
def failing_plainly() -> Iterator[None]:
    try:
        yield
    except AutotuneError:
        raise
    except (RuntimeError, ValueError, MemoryError) as error:
        raise AutotuneError(f"the model's step failed ({models.describe(error)})") from None


def _encoded(name: str) -> tuple[int, ...] | None:
    from mlx_lm.utils import load_tokenizer

    # A tokenizer may be absent, or need code or packages that are. Speed does not depend on it.
    with suppress(Exception):
        return tuple(
            load_tokenizer(models.locate(name), {"trust_remote_code": False}).encode(_TEXT)
        )
    return None


def _random_text(model: Any) -> tuple[int, ...]:
    """Varied tokens, so that a mixture's experts are all in use."""
    with failing_plainly():
        vocabulary = model(mx.zeros((1, 1), mx.int32), cache=caches.empty(model)).shape[-1]
    return tuple(mx.random.randint(0, vocabulary, (2048,)).tolist())


def filled_cache(loaded: LoadedModel, read: int = _FEW_TOKENS) -> Cache:
    """A cache of `CACHED_TOKENS`, of which the model has really read the first few."""
    cache = caches.empty(loaded.model)
    loaded.model(mx.array([loaded.tokens(read)]), cache=cache)
    return lengthened(cache, CACHED_TOKENS)


def lengthened(cache: Cache, count: int) -> Cache:
    """A step's time depends on how many keys there are, and not on what they hold."""
    longer = caches.lengthened(cache, count)
    mx.eval([layer.state for layer in longer])
    return longer
