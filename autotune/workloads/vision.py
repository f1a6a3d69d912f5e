"""Builds a model through mlx-vlm, in a form that mlx-lm's generators can drive."""

import copy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from autotune.errors import AutotuneError
from autotune.ops.formats import Quantization
from autotune.workloads import without_weights
from autotune.workloads.without_weights import Config, StoredFormat

NOT_INSTALLED = "mlx-vlm is not installed"
_SECTIONS = ["text", "vision", "perceiver", "projector", "audio"]


class TextOnly(nn.Module):
    """The language model of one of mlx-vlm's models, which gives plain logits as mlx-lm's do.

    Attributes:
        whole: Gives that model. As a function, it keeps the towers out of the parameters.
    """

    def __init__(self, whole: Any) -> None:
        super().__init__()
        self.language_model, self.whole = whole.language_model, lambda: whole
        self.args = getattr(whole.config, "text_config", whole.config)

    @property
    def layers(self) -> Any:
        return self.language_model.layers

    def make_cache(self) -> Any:
        from mlx_vlm.models.cache import make_prompt_cache

        return make_prompt_cache(self.language_model)

    def __call__(self, tokens: mx.array, cache: Any = None) -> mx.array:
        return self.language_model(tokens, cache=cache).logits


def is_installed() -> bool:
    return find_spec("mlx_vlm") is not None


def knows(config: Config) -> bool:
    """Say whether mlx-vlm is installed, and has this architecture."""
    if not (is_installed() and config["model_type"].replace("-", "_").isidentifier()):
        return False
    from mlx_vlm.utils import get_model_type

    return find_spec(f"mlx_vlm.models.{get_model_type(config)}") is not None


def load(folder: Path) -> TextOnly:
    """Load the model lazily from its weights."""
    from mlx_vlm.utils import load_model

    return TextOnly(load_model(folder, lazy=True))


def from_config(
    config: Config, stored: StoredFormat, dtype: str, packing: Quantization | None
) -> TextOnly:
    """Build the model with random weights, in its stored format or as converted to `packing`."""
    from mlx_vlm.utils import get_model_and_args, update_module_configs

    if stored.unreadable and not packing:
        raise AutotuneError(stored.unreadable)
    config = copy.deepcopy(config)
    config.setdefault("text_config", config.pop("llm_config", {}))
    config = {"vision_config": {}, "audio_config": {}} | config
    package = get_model_and_args(config)[0]
    settings = package.ModelConfig.from_dict(config)
    whole = package.Model(update_module_configs(settings, package, config, _SECTIONS)).eval()
    without_weights.cast(whole, dtype)
    if chosen := packing or stored.packing:
        quantize(whole, chosen, {} if packing else stored.settings)
    return TextOnly(whole)


def quantize(whole: Any, packing: Quantization, stated: Config) -> None:
    """Quantize as `mlx_vlm.convert` does, which skips the towers, but for the `stated` layers."""
    from mlx_vlm.utils import skip_multimodal_module

    converted = getattr(whole, "quant_predicate", None) or (lambda path, layer: True)

    def chosen(path: str, layer: Any) -> Any:
        return stated.get(path, not skip_multimodal_module(path) and converted(path, layer))

    without_weights.quantize(whole, packing, chosen)
