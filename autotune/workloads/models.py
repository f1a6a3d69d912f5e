"""Builds an mlx-lm model lazily, from its weights if they are at hand and else from its config."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map_with_path

from autotune.errors import AutotuneError
from autotune.ops.formats import DTYPES, FORMATS, Quantization
from autotune.workloads.shapes import parse_dtype

RECORD_INSTEAD = (
    "record its shapes with `mlx-autotune run --record FILE -- COMMAND`, "
    "then use `tune --workload FILE`"
)
Config = dict[str, Any]


def locate(name: str) -> Path:
    """The folder with the model's config.json. For a hub name, only that file is fetched."""
    path = Path(name).expanduser()
    if path.name == "config.json" and path.is_file():
        return path.parent
    if name and path.is_dir() and (path / "config.json").is_file():
        return path
    if not name or path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise AutotuneError(f"{name!r} is not a folder with a config.json")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json")).parent
    except Exception as error:  # The hub's client raises those of its HTTP library too.
        cause = describe(error)
        raise AutotuneError(f"{name} is no folder, and the hub did not give it ({cause})") from None


def build(name: str, dtype: str | None, packing: Quantization | None) -> tuple[nn.Module, bool]:
    """The model, with nothing evaluated, and whether its weights are its own or are random.

    `dtype` and `packing` take the place of the model's own, as `mlx_lm.convert` would do it.
    """
    dtype = dtype and parse_dtype(dtype)
    try:
        from mlx_lm import utils
    except ImportError as error:
        raise AutotuneError(f"--model needs mlx-lm ({error}); install the lm extra") from None
    folder = locate(name)
    config = _read_config(utils, folder)
    try:
        scheme = _scheme(config)
        if packing and packing != _default(scheme):
            scheme, changed = packing.keywords, True
        else:
            changed = False
        model = None
        if not (changed and _scheme(config)):
            # With files missing, the config alone still gives every shape.
            with suppress(FileNotFoundError, ValueError):
                model = utils.load_model(folder, lazy=True)[0]
        if real := model is not None:
            _cast(model, dtype)
        else:
            model = _from_config(utils, config, dtype)
        if changed or not real:
            _quantize(model, scheme)
    except Exception as error:  # An architecture's code may raise anything at a config.
        raise AutotuneError(f"cannot build {name} ({describe(error)}); {RECORD_INSTEAD}") from None
    return model, real


def describe(error: Exception) -> str:
    """The first line of an error that is not ours."""
    line = (str(error).strip().splitlines() or [""])[0].rstrip(".")
    plain = isinstance(error, ValueError | OSError) and line
    return line if plain else f"{type(error).__name__}: {line}"


def _read_config(utils: Any, folder: Path) -> Config:
    try:
        config = utils.load_config(folder)
    except (OSError, UnicodeError, json.JSONDecodeError, RecursionError, TypeError) as error:
        raise AutotuneError(f"cannot read {folder / 'config.json'}: {describe(error)}") from None
    if not (isinstance(config, dict) and isinstance(config.get("model_type"), str)):
        raise AutotuneError(f"{folder / 'config.json'} names no model_type; {RECORD_INSTEAD}")
    return config


def _setting(config: Config, *names: str) -> Any:
    """A model with several towers keeps the language model's settings in text_config."""
    sections = (config, config.get("text_config") or {})
    return next((found for section in sections for n in names if (found := section.get(n))), None)


def _scheme(config: Config) -> Config | None:
    """The default format, beside an entry for each layer that differs from it."""
    return _setting(config, "quantization", "quantization_config")


def _default(scheme: Config | None) -> Quantization | None:
    """The format of most layers, where the config states it in a way that mlx-lm keeps."""
    method = scheme and scheme.get("quant_method")
    if method in FORMATS:
        return Quantization.of(None, None, method)
    if scheme and method in (None, "awq", "gptq"):
        return Quantization.of(scheme["bits"], scheme["group_size"], scheme.get("mode", "affine"))
    return None


def _from_config(utils: Any, config: Config, dtype: str | None) -> nn.Module:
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
    _cast(model, dtype or parse_dtype(_setting(config, "dtype", "torch_dtype") or "float32"))
    return model


def _cast(model: Any, dtype: str | None) -> None:
    allowed = getattr(model, "cast_predicate", lambda path: True)

    def cast(path: str, value: mx.array) -> mx.array:
        floating = mx.issubdtype(value.dtype, mx.floating)
        return value.astype(DTYPES[dtype]) if dtype and floating and allowed(path) else value

    model.update(tree_map_with_path(cast, model.parameters()))


def _quantize(model: Any, scheme: Config | None) -> None:
    if not scheme:
        return
    if (default := _default(scheme)) is None:
        raise AutotuneError(f"only its weights tell the format of {scheme['quant_method']}")
    preference = getattr(model, "quant_predicate", None)

    def choice(path: str, layer: Any) -> Any:
        if not hasattr(layer, "to_quantized"):
            return False
        if path in scheme:
            return scheme[path]
        fits = layer.weight.shape[-1] % default.group_size == 0
        return fits and (preference(path, layer) if preference else True)

    nn.quantize(model, **default.keywords, class_predicate=choice)
