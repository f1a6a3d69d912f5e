"""Declares the libraries whose language models can be replayed.

Each keeps its architectures in one package, with its caches in `cache` and its attention over a
quantized cache in `base`. Nothing here imports one: a program that has a model has done so.
"""

import inspect
import sys
from dataclasses import dataclass
from types import ModuleType


@dataclass(frozen=True, slots=True)
class FrontEnd:
    """A library that calls language models.

    Attributes:
        models: The package of its architectures.
        model_class: The name of each architecture's class that turns tokens into logits.
        caches: Its classes of cache that do what the adapter of the same name says.
        state: The attributes behind an `ArraysCache`'s arrays, left padding and lengths.
        offsets_in_place: Whether a batch's cache adds to its array of offsets in place.
        tests_offsets: Whether its models take another path when an offset is an array.
        composites: Its functions that a capture keeps as one node, of the function's name.
        mask_makers: Its methods that read a cache's offset only to choose the form of a mask.
    """

    models: str
    model_class: str
    caches: tuple[str, ...]
    state: frozenset[str] = frozenset({"cache", "left_padding", "lengths"})
    offsets_in_place: bool = False
    tests_offsets: bool = False
    composites: tuple[str, ...] = ()
    mask_makers: tuple[str, ...] = ()

    @property
    def package(self) -> str:
        return self.models.partition(".")[0]

    def module(self, name: str) -> ModuleType | None:
        """Give one of the modules beside its architectures, if the program has imported it."""
        return sys.modules.get(f"{self.models}.{name}")


_COMMON = ("KVCache", "RotatingKVCache", "BatchKVCache")
_ALL = (*_COMMON, "QuantizedKVCache", "BatchRotatingKVCache")
MLX_LM = FrontEnd("mlx_lm.models", "Model", _ALL)
MLX_VLM = FrontEnd(
    "mlx_vlm.models",
    "LanguageModel",
    _ALL,
    frozenset({"cache", "_left_padding", "_left_padding_advance", "_lengths", "_lengths_advance"}),
    offsets_in_place=True,
    tests_offsets=True,
    composites=(
        # Copies of mlx-lm's, which have the same winners.
        "qwen3_5.gated_delta.gated_delta_ops",
        "qwen3_5.gated_delta.gated_delta_kernel",
        # On Metal it makes an `mx.custom_function`, which MLX cannot export.
        "rope_utils._fast_mrope_apply",
    ),
    mask_makers=("gemma4.language.Gemma4TextModel._make_masks",),
)
MLX_AUDIO = FrontEnd("mlx_audio.lm.models", "Model", _COMMON, offsets_in_place=True)
# patching/startup/sitecustomize.py, which can import nothing of ours, names their packages too.
FRONT_ENDS = (MLX_LM, MLX_VLM, MLX_AUDIO)


def defining(kind: type) -> FrontEnd | None:
    """Find the front end among whose architectures this class is defined."""
    module = str(kind.__module__)
    return next((front for front in FRONT_ENDS if module.startswith(f"{front.models}.")), None)


def is_model(kind: type) -> bool:
    """Say whether a front end defines this class as a whole language model."""
    return (front := defining(kind)) is not None and kind.__name__ == front.model_class


def is_backbone(kind: type) -> bool:
    """Say whether a front end names this class as the layers under a head, like `LlamaModel`."""
    named = kind.__name__.endswith("Model") and kind.__name__ != "Model"
    if not named or defining(kind) is None or is_model(kind):
        return False
    # A vision tower is named so too.
    return "cache" in inspect.signature(kind.__call__).parameters
