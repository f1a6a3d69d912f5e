"""Puts a model on the device to be timed, with tokens to prompt it and a cache to start from."""

import json
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from autotune import backends, locations
from autotune.errors import AutotuneError
from autotune.lm.verdicts import SHORT_CONTEXT, fingerprint
from autotune.ops.formats import Quantization
from autotune.workloads import caches, models, vision
from autotune.workloads.caches import Cache

# Of the device's memory. The rest is for caches, and for making random weights.
WEIGHTS_SHARE = 0.8
# Enough that a cache's keys and values are not all alike.
_FEW_TOKENS = 3

_TEXT = (
    "A lighthouse keeper on a northern island kept a log for forty years. Each evening she wrote "
    "down the wind, the ships that passed, and what she had mended that day. When the light was "
    "automated, a historian came to read the books, and found that they told a larger story than "
    "anyone had expected. The first volume begins in a winter of storms, and describes how the"
)


@dataclass(frozen=True, slots=True)
class ModelSpec:
    """Says which model to build: its name or folder, any other format for it, and an adapter."""

    name: str
    dtype: str | None = None
    packing: Quantization | None = None
    adapter: str | None = None

    @property
    def converted(self) -> bool:
        """Whether it may differ from what a program would load under this name."""
        return bool(self.dtype or self.packing)

    def build(
        self, note: models.Note = lambda remark: None, layers: tuple[int, int] | None = None
    ) -> tuple[Any, bool]:
        """Build the model as `models.build` does, and add the adapter."""
        model, real = models.build(self.name, self.dtype, self.packing, note, layers)
        if self.adapter is not None:
            try:
                _adapt(model, locations.expand(self.adapter), layers)
            except (OSError, ValueError, RuntimeError, AttributeError, LookupError) as error:
                cause = " ".join(str(error).split()[:40])
                raise AutotuneError(f"cannot load the adapter {self.adapter}: {cause}") from None
        return model, real


def _adapt(model: Any, folder: Path, layers: tuple[int, int] | None) -> None:
    """Add a LoRA adapter. A shortened model gets random weights, on the same share of layers."""
    from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters

    if isinstance(model, vision.TextOnly) and layers is None:
        from mlx_vlm.trainer import apply_lora_layers

        apply_lora_layers(model.whole(), folder)
    elif layers is None:
        load_adapters(model, str(folder))
    else:
        config = json.loads((folder / "adapter_config.json").read_bytes())
        if (kind := config.get("fine_tune_type", "lora")) != "full":
            count = max(1, config["num_layers"] * layers[0] // layers[1])
            adapted = layers[0] if config["num_layers"] <= 0 else count
            linear_to_lora_layers(model, adapted, config["lora_parameters"], kind == "dora")
    model.eval()


@dataclass(frozen=True, slots=True)
class LoadedModel:
    """A model whose weights are on the device.

    Attributes:
        real: Whether its weights are its own, and not random.
        text: Tokens to prompt it with.
    """

    model: Any
    real: bool
    text: tuple[int, ...]

    def tokens(self, count: int, start: int = 0) -> list[int]:
        return list(islice(cycle(self.text), start, start + count))


def import_mlx_lm() -> None:
    """Import mlx-lm without PyTorch, which takes seconds. It is for our own processes only."""
    if "torch" not in sys.modules:
        # transformers then takes it to be absent.
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            # Building the model says what to install.
            with suppress(ImportError):
                import mlx_lm  # noqa: F401
        finally:
            del sys.modules["torch"]


def load(spec: ModelSpec, note: models.Note = lambda remark: None) -> LoadedModel:
    """Load the whole model, with a real text if it has its own weights and a tokenizer."""
    mx.random.seed(0)
    model, real = spec.build(note)
    if (needed := weight_bytes(model)) > (room := backends.current().limits.memory_bytes):
        sizes = f"{needed / 1e9:.1f} GB, and there are {room / 1e9:.1f}"
        raise AutotuneError(f"{spec.name} needs {sizes}")
    return on_device(model, real, _encoded(spec.name) if real else None)


def load_within(spec: ModelSpec, room: float, note: models.Note) -> LoadedModel:
    """Load the model, or as many of its first layers as fit in `room` bytes."""
    mx.random.seed(0)
    model, real = spec.build()
    if weight_bytes(model) > room:
        whole, model, real = len(model.layers), shortened(model, spec, room), False
        note(
            f"{spec.name} is raced with {len(model.layers)} of its {whole} layers, to fit in memory"
        )
    return on_device(model, real)


def on_device(model: Any, real: bool = True, text: tuple[int, ...] | None = None) -> LoadedModel:
    """Evaluate the weights. The default text is random, so that a mixture uses all its experts."""
    with failing_plainly():
        # One at a time, since each may pass through float32 on its way to four bits.
        for _, weight in tree_flatten(model.parameters()):
            mx.eval(weight)
        vocabulary = model(mx.zeros((1, 1), mx.int32), cache=caches.empty(model)).shape[-1]
    mx.clear_cache()
    return LoadedModel(model, real, text or (*random.Random(0).choices(range(vocabulary), k=2048),))


def weight_bytes(module: Any) -> int:
    return sum(weight.nbytes for _, weight in tree_flatten(module.parameters()))


def shortened(model: Any, spec: ModelSpec, room: float) -> Any:
    """Build as many layers as `room` bytes hold, with random weights and one of each kind."""
    spare, count = room - weight_bytes(model), len(model.layers)
    while spare < 0 and count > 1:
        count -= 1
        spare += weight_bytes(model.layers[count])
    if spare >= 0:
        weights = (weight for _, weight in tree_flatten(model.parameters()))
        floats = (weight for weight in weights if mx.issubdtype(weight.dtype, mx.floating))
        dtype = str(max(floats, key=lambda weight: weight.size).dtype)
        short, _ = replace(spec, dtype=dtype).build(layers=(count, len(model.layers)))
        if len(short.layers) != count:
            raise AutotuneError(f"{spec.name} does not fit, and cannot be built with fewer layers")
        if fingerprint(short) == fingerprint(model):
            return short
    raise AutotuneError(f"one layer of each kind does not fit in {room / 1e9:.1f} GB")


@contextmanager
def failing_plainly() -> Iterator[None]:
    """Turn an error of MLX's or of the model's code into one line for users."""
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


def filled_cache(loaded: LoadedModel, prompt: bool = False) -> Cache:
    """Make a short cache: by reading a whole `prompt`, or by repeating the keys of a few steps.

    Steps of one token need only the kernels of decoding. On CUDA, a prompt's take long to compile.
    """
    cache = caches.empty(loaded.model)
    tokens = mx.array([loaded.tokens(SHORT_CONTEXT if prompt else _FEW_TOKENS)], mx.uint32)
    for step in [tokens] if prompt else tokens.split(_FEW_TOKENS, axis=1):
        loaded.model(step, cache=cache)
    return lengthened(cache, SHORT_CONTEXT)


def lengthened(cache: Cache, count: int, kv_bits: int | None = None) -> Cache:
    """Copy a cache at this length. A step's time depends on how many keys there are, not which."""
    longer = caches.lengthened(cache, count, kv_bits)
    # One layer at a time, since making each takes several times its memory.
    for layer in longer:
        mx.eval(layer.state)
    return longer
