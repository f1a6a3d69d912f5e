"""Builds a model from its config.json alone, which leaves its dtype and formats to be inferred."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map_with_path

from autotune.errors import AutotuneError
from autotune.ops.formats import FORMATS, Quantization
from autotune.workloads.values import parse_dtype

Config = dict[str, Any]

# Their scales are float16 whatever the config says, and mlx-lm casts the model to its scales.
_FLOAT16_METHODS = ("awq", "gptq")
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
# mlx-lm and transformers nest a language model under these in different orders.
_WRAPPERS = re.compile(r"\b(language_model|model)\.")


def build(config: Config, dtype: str | None, note: Callable[[str], None]) -> Any:
    """The model before it is quantized, with random weights."""
    from mlx_lm import utils

    if config.get("model_file"):
        raise AutotuneError("its architecture is code in its folder, which is never run")
    model_class, arguments_class = utils._get_classes(config)
    model = model_class(arguments_class.from_dict(config))
    model.eval()
    if config["model_type"] == "gpt2":
        # Its checkpoints hold KxN matrices, which mlx-lm loads as transposed views.
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                bound = layer.weight.shape[1] ** -0.5
                layer.weight = mx.random.uniform(-bound, bound, layer.weight.shape[::-1]).T
    if dtype is None:
        dtype, ground = _likely_dtype(config)
        note(f"the model is taken to be {dtype}, {ground}; if it is not, give --dtype")
    cast(model, dtype)
    return model


def with_layers(config: Config, count: int) -> Config:
    """The config of the first `count` layers. Lists with an item for each layer are cut too."""
    whole = next((config[name] for name in _LAYER_COUNTS if name in config), None)

    def cut(name: str, value: Any) -> Any:
        if name == "text_config" and value:
            return with_layers(value, count)
        if name in _LAYER_COUNTS:
            return count
        listed = isinstance(value, list) or (isinstance(value, str) and "pattern" in name)
        return value[:count] if listed and len(value) == whole else value

    return {name: cut(name, value) for name, value in config.items()}


def _likely_dtype(config: Config) -> tuple[str, str]:
    scheme = scheme_of(config) or {}
    if (method := scheme.get("quant_method")) in _FLOAT16_METHODS:
        return "float16", f"as {method.upper()} checkpoints are"
    if stated := _setting(config, "dtype", "torch_dtype"):
        converted = ", which mlx_lm.convert does not update" * ("quantization" in config)
        return parse_dtype(stated), f"from its config{converted}"
    return "float32" if config[
        "model_type"
    ] == "gpt2" else "bfloat16", "as its config names no dtype"


def _setting(config: Config, *names: str) -> Any:
    """A model with several towers keeps the language model's settings in text_config."""
    sections = (config, config.get("text_config") or {})
    return next((found for section in sections for n in names if (found := section.get(n))), None)


def scheme_of(config: Config) -> Config | None:
    """The default format, beside an entry for each layer that differs from it."""
    return _setting(config, "quantization", "quantization_config")


def default_format(scheme: Config | None) -> Quantization | None:
    """The format of most layers, where the config states it in a way that mlx-lm keeps."""
    method = scheme and scheme.get("quant_method")
    if method in FORMATS:
        return Quantization.of(None, None, method)
    if scheme and method in _FLOAT16_METHODS:
        return Quantization.of(scheme.get("bits"), scheme.get("group_size", 128))
    if scheme and method is None:
        return Quantization.of(scheme["bits"], scheme["group_size"], scheme.get("mode", "affine"))
    return None


def cast(model: Any, dtype: str | None) -> None:
    allowed = getattr(model, "cast_predicate", lambda path: True)

    def convert(path: str, value: mx.array) -> mx.array:
        floating = mx.issubdtype(value.dtype, mx.floating)
        return value.astype(getattr(mx, dtype)) if dtype and floating and allowed(path) else value

    model.update(tree_map_with_path(convert, model.parameters()))


def quantize(model: Any, scheme: Config | None) -> None:
    if not scheme:
        return
    if (default := default_format(scheme)) is None:
        raise AutotuneError(f"only its weights tell the format of {scheme['quant_method']}")
    preference = getattr(model, "quant_predicate", None)

    def choice(path: str, layer: Any) -> Any:
        if not hasattr(layer, "to_quantized"):
            return False
        if path in scheme:
            return scheme[path]
        if layer.weight.shape[-1] % default.group_size:
            return False
        if "quant_method" in scheme:
            return _converted_elsewhere(path, layer, scheme)
        return preference(path, layer) if preference else True

    nn.quantize(model, **default.keywords, class_predicate=choice)


def _converted_elsewhere(path: str, layer: Any, scheme: Config) -> bool:
    """Other tools leave the embedding, the head and the layers that they list as they were."""
    if isinstance(layer, nn.Embedding) or (path.endswith("lm_head") and not scheme.get("lm_head")):
        return False
    bare, listed = _WRAPPERS.sub("", path), scheme.get("modules_to_not_convert") or ()
    return not any(fnmatchcase(f".{bare}.", f"*.{_WRAPPERS.sub('', name)}.*") for name in listed)
