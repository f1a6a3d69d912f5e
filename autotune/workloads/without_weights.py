"""Builds a model with random weights, from its weight files' headers or from its config alone.

Both go through mlx-lm's own loader, in a scratch folder that holds only the model's settings.
"""

import io
import json
import re
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map_with_path

from autotune.errors import AutotuneError
from autotune.ops.formats import Quantization, packing_from_record
from autotune.workloads.hub import SETTINGS, Headers
from autotune.workloads.values import parse_dtype

Config = dict[str, Any]

# As `mx.load` reads them: 8-bit floats arrive as bytes.
_DTYPES = {
    **{"BF16": mx.bfloat16, "F16": mx.float16, "F32": mx.float32, "BOOL": mx.bool_},
    **{f"U{bits}": getattr(mx, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": getattr(mx, f"int{bits}") for bits in (8, 16, 32, 64)},
    **dict.fromkeys(("F8_E4M3", "F8_E8M0"), mx.uint8),
}
_DENSE = dict.fromkeys(("quantization", "quantization_config", "quantize_activations"))
_LAYER_COUNT = re.compile(r"(n|num)_(\w+_)?(layer|block)s?")
# The keys under which other tools list the layers that they did not quantize.
_EXCLUSIONS = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules")
# mlx-lm and transformers nest a language model under these in different orders.
_WRAPPERS = re.compile(r"\b(language_model|model)\.")


@dataclass(frozen=True, slots=True)
class StoredFormat:
    """How a checkpoint is quantized.

    Attributes:
        settings: What its files state, which is nothing for a dense checkpoint.
        packing: The format of most layers once mlx-lm has loaded it, if the settings tell that.
        unreadable: Why they do not.
    """

    settings: Config
    packing: Quantization | None = None
    unreadable: str | None = None


def stored_format(folder: Path) -> StoredFormat:
    """Ask mlx-lm's loader what the settings in `folder` mean, by loading a model with no layers."""
    from mlx_lm import utils

    stated: Config = {}

    def keep(config: Config) -> None:
        found = config.get("quantization") or config.get("quantization_config") or {}
        stated.update(found if isinstance(found, dict) else {"name": found})
        stated.update(stated.pop("quantization", {}))

    classes = (lambda arguments: nn.Module()), SimpleNamespace(from_dict=keep)
    try:
        _, config = utils.load_model(folder, strict=False, get_model_classes=lambda config: classes)
        if (packing := packing_from_record(config.get("quantization") or {})) or not stated:
            return StoredFormat(stated, packing)
        cause = "only its weights tell how mlx-lm loads that"
    except KeyError as error:
        cause = f"mlx-lm needs the key {error} there"
    except (ValueError, TypeError) as error:
        if not stated:
            raise AutotuneError(f"cannot read {SETTINGS[1]}: {error}") from None
        cause = f"mlx-lm cannot read that: {error}"
    named = {key: value for key, value in stated.items() if not isinstance(value, dict | list)}
    return StoredFormat(stated, None, f"its format is {json.dumps(named):.200}, and {cause}")


def from_config(
    folder: Path, config: Config, stored: StoredFormat, dtype: str, packing: Quantization | None
) -> Any:
    """Build the model of `config` in its stored format, or as converted to `packing`."""
    if stored.unreadable and not packing:
        raise AutotuneError(stored.unreadable)

    def prepare(model: Any) -> None:
        if config["model_type"] == "gpt2":
            # Its checkpoints hold KxN matrices, which mlx-lm loads as transposed views.
            for layer in model.modules():
                if isinstance(layer, nn.Linear):
                    bound = layer.weight.shape[1] ** -0.5
                    layer.weight = mx.random.uniform(-bound, bound, layer.weight.shape[::-1]).T
        cast(model, dtype)
        if packing:
            quantize(model, packing)
        elif stored.packing:
            quantize(model, stored.packing, _stored_as_default(model, stored.settings))
        vars(model)["sanitize"] = dict

    return _load(folder, config | _DENSE if packing else config, prepare, strict=False)


def from_headers(folder: Path, headers: Headers) -> Any:
    """Build the model that mlx-lm would load from tensors of these dtypes and shapes."""
    if unknown := {kind for kind, _ in headers.values()} - _DTYPES.keys():
        raise ValueError(f"MLX has no dtype {min(unknown)}")
    tensors = {name: hollow(shape, _DTYPES[kind]) for name, (kind, shape) in headers.items()}
    initial: dict[str, mx.array] = {}

    def prepare(model: Any) -> None:
        initial.update(tree_flatten(model.parameters()))
        # The loader passes the files' tensors through `sanitize`, which is where ours enter.
        own = getattr(model, "sanitize", dict)
        vars(model)["sanitize"] = lambda none: own(tensors)

    mx.save_safetensors(str(folder / "model.safetensors"), {})
    model = _load(folder, {}, prepare, strict=True)
    _randomize(model, initial)
    return model


def _load(folder: Path, changes: Config, prepare: Callable[[Any], None], strict: bool) -> Any:
    """Run mlx-lm's loader. `prepare` sees the new model first, and gives it a `sanitize`."""
    from mlx_lm import utils

    def classes(config: Config) -> tuple[Any, Any]:
        model_class, arguments_class = utils._get_classes(config)

        def make(arguments: Any) -> Any:
            prepare(model := model_class(arguments))
            return model

        return make, arguments_class

    model, _ = utils.load_model(
        folder, lazy=True, strict=strict, model_config=changes, get_model_classes=classes
    )
    del vars(model)["sanitize"]
    return model


def with_layers(config: Config, count: int, whole: int) -> Config:
    """Cut a config from `whole` layers to the first `count`, in its counts and per-layer lists."""

    def cut(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return with_layers(value, count, whole)
        if isinstance(value, list) or (isinstance(value, str) and "pattern" in name):
            return value[:count] if len(value) == whole else value
        return count if value == whole and _LAYER_COUNT.fullmatch(name) else value

    return {name: cut(name, value) for name, value in config.items()}


def likely_dtype(config: Config, stored: StoredFormat) -> tuple[str, str]:
    """Guess the dtype of a checkpoint, and give the reason for the guess."""
    # Their scales are float16 whatever the config says, and mlx-lm casts the model to its scales.
    if (method := stored.settings.get("quant_method")) in ("awq", "gptq"):
        return "float16", f"as {method.upper()} checkpoints are"
    for section in (config, config.get("text_config") or {}):
        if stated := section.get("dtype") or section.get("torch_dtype"):
            converted = ", which mlx_lm.convert does not update" * ("quantization" in config)
            return parse_dtype(stated), f"from its config{converted}"
    usual = "float32" if config["model_type"] == "gpt2" else "bfloat16"
    return usual, "as its config names no dtype"


def cast(model: Any, dtype: str) -> None:
    """Convert the floating-point weights that `mlx_lm.convert --dtype` would."""
    allowed = getattr(model, "cast_predicate", lambda path: True)

    def convert(path: str, value: mx.array) -> mx.array:
        floating = mx.issubdtype(value.dtype, mx.floating)
        return value.astype(getattr(mx, dtype)) if floating and allowed(path) else value

    model.update(tree_map_with_path(convert, model.parameters()))


def quantize(
    model: Any, packing: Quantization, chosen: Callable[[str, Any], bool] | None = None
) -> None:
    """Quantize the `chosen` layers, or by default as `mlx_lm.convert` does."""
    from mlx_lm import utils

    with redirect_stdout(None):
        utils.quantize_model(model, {}, **packing.keywords, quant_predicate=chosen)


def _stored_as_default(model: Any, settings: Config) -> Callable[[str, Any], bool]:
    """Guess which layers a checkpoint holds in its default format. Only its weights say so."""
    if "quant_method" not in settings:
        # mlx-lm's converter lists the layers of another format, but not those that it left dense.
        converted = getattr(model, "quant_predicate", None) or (lambda path, layer: True)
        return lambda path, layer: path not in settings and bool(converted(path, layer))
    listed = [name for key in _EXCLUSIONS for name in settings.get(key) or ()]
    # These two tools list all that they leave out. The others skip the head unless told not to.
    if not settings.get("lm_head", settings["quant_method"] in ("modelopt", "compressed-tensors")):
        listed.append("lm_head")
    return lambda path, layer: (
        not isinstance(layer, nn.Embedding) and not any(_names(name, path) for name in listed)
    )


def _names(pattern: str, path: str) -> bool:
    """Tell whether a name, a glob or a `re:` pattern covers the layer at `path`."""
    if pattern.startswith("re:"):
        return re.match(pattern[3:], path) is not None
    return fnmatchcase(f".{_WRAPPERS.sub('', path)}.", f"*.{_WRAPPERS.sub('', pattern)}.*")


def hollow(shape: Any, dtype: mx.Dtype) -> mx.array:
    """Make an array that takes no memory, even if a model's code evaluates it."""
    return mx.broadcast_to(mx.zeros((), dtype), shape)


def is_transposed(weight: mx.array) -> bool:
    """Tell whether a lazy weight is a transposed view. Only its graph shows that."""
    if weight.ndim != 2 or not mx.issubdtype(weight.dtype, mx.floating):
        return False
    graph = io.StringIO()
    mx.export_to_dot(graph, weight)
    return graph.getvalue().count("Transpose") % 2 == 1


def _randomize(model: Any, initial: dict[str, mx.array]) -> None:
    """Give the layers their initial values back, in the loaded dtypes, formats and layouts."""

    def like(path: str, loaded: mx.array) -> mx.array:
        if path not in initial or initial[path].shape != loaded.shape:
            return loaded
        value = initial[path].astype(loaded.dtype)
        return value.reshape(value.shape[::-1]).T if is_transposed(loaded) else value

    model.update(tree_map_with_path(like, model.parameters()))
    for path, layer in model.named_modules():
        dense = initial.get(f"{path}.weight")
        if "scales" in layer and hasattr(layer, "bits") and dense is not None:
            dtype = layer.scales.dtype if layer.mode == "affine" else mx.bfloat16
            packed = mx.quantize(dense.astype(dtype), layer.group_size, layer.bits, layer.mode)
            layer.update(dict(zip(("weight", "scales", "biases"), packed, strict=False)))
