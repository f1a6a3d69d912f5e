"""The model that is timed: its weights on the device, its text, and caches to start from."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from autotune import backends
from autotune.errors import AutotuneError
from autotune.ops.formats import Quantization
from autotune.ops.problem import cdiv
from autotune.workloads import models

CACHED_TOKENS = 64
Cache = list[Any]

_TEXT = (
    "A lighthouse keeper on a northern island kept a log for forty years. Each evening she wrote "
    "down the wind, the ships that passed, and what she had mended that day. When the light was "
    "automated, a historian came to read the books, and found that they told a larger story than "
    "anyone had expected. The first volume begins in a winter of storms, and describes how the"
)


@dataclass(frozen=True, slots=True)
class Subject:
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
) -> Subject:
    mx.random.seed(0)
    model, real = models.build(name, dtype, packing, note)
    weights = [weight for _, weight in tree_flatten(model.parameters())]
    needed, room = sum(w.nbytes for w in weights), backends.current().limits.memory_bytes
    if needed > room:
        raise AutotuneError(f"{name} needs {needed / 1e9:.1f} GB, and there are {room / 1e9:.1f}")
    # One at a time, since each may pass through float32 on its way to four bits.
    for weight in weights:
        mx.eval(weight)
    mx.clear_cache()
    text = _encoded(name) if real else None
    return Subject(model, real, text or _random_text(model), room - needed)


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
        vocabulary = model(mx.zeros((1, 1), mx.int32), cache=empty_cache(model)).shape[-1]
    return tuple(mx.random.randint(0, vocabulary, (2048,)).tolist())


def empty_cache(model: Any) -> Cache:
    from mlx_lm.models.cache import make_prompt_cache

    return make_prompt_cache(model)


def filled_cache(subject: Subject, count: int = CACHED_TOKENS) -> Cache:
    cache = empty_cache(subject.model)
    subject.model(mx.array([subject.tokens(count)]), cache=cache)
    mx.eval([layer.state for layer in cache])
    return cache


def lengthened(cache: Cache, count: int) -> Cache:
    """A copy that holds `count` tokens, by repeating the keys and values that it has.

    A step's time depends on how many there are. Reading a real prompt would take minutes.
    """
    longer = copy.deepcopy(cache)
    for layer in _growing(longer):
        if (more := count - layer.offset) > 0:
            held = min(layer.offset, layer.keys.shape[2])
            repeats = (1, 1, cdiv(more, held), 1)
            pair = (mx.tile(part[:, :, :held], repeats) for part in (layer.keys, layer.values))
            mx.eval(layer.update_and_fetch(*(part[:, :, :more] for part in pair)))
    return longer


def bytes_per_token(cache: Cache) -> int:
    parts = (part for layer in _growing(cache) for part in (layer.keys, layer.values))
    return sum(part.nbytes // part.shape[2] for part in parts)


def _growing(cache: Cache) -> Iterator[Any]:
    """The layers that hold keys. A state-space layer is the same size after any context."""
    for layer in cache:
        if hasattr(layer, "caches"):
            yield from _growing(layer.caches)
        elif isinstance(getattr(layer, "keys", None), mx.array):
            yield layer
