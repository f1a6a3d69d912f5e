"""Builds a language model lazily: from its weights, or else their headers, or else its config."""

import json
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from autotune import locations
from autotune.errors import AutotuneError
from autotune.ops.formats import Quantization
from autotune.workloads import hub, vision, without_weights
from autotune.workloads.values import parse_dtype
from autotune.workloads.without_weights import Config

RECORD_INSTEAD = (
    "record its shapes with `mlx-autotune run --record FILE -- COMMAND`, "
    "then use `tune --workload FILE`"
)
Note = Callable[[str], None]

_WEIGHTS = "model*.safetensors"


def locate(name: str) -> Path | None:
    """Find the folder with the model's config.json. A hub name may have none in the cache."""
    return _own_folder(name) or hub.cached(name)


def _own_folder(name: str) -> Path | None:
    path = locations.expand(name)
    if path.name == "config.json" and path.is_file():
        return path.parent
    if name and path.is_dir() and (path / "config.json").is_file():
        return path
    if not name or path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise AutotuneError(f"{name!r} is not a folder with a config.json")
    return None


def build(
    name: str,
    dtype: str | None,
    packing: Quantization | None,
    note: Note = lambda remark: None,
    layers: tuple[int, int] | None = None,
    sighted: bool = False,
) -> tuple[nn.Module, bool]:
    """Build the model with nothing evaluated, and say whether it has its own weights.

    `dtype` and `packing` take the place of the model's own, as `mlx_lm.convert` would do it.
    `note` is told of each guess. `layers` of (8, 32) keeps 8 of its 32, with random weights.
    mlx-lm builds it, unless only mlx-vlm can or it is to be `sighted`, with its vision tower.
    """
    dtype = dtype and parse_dtype(dtype)
    try:
        from mlx_lm import utils
    except ImportError as error:
        raise AutotuneError(f"--model needs mlx-lm ({error}); install the lm extra") from None
    with TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        if (folder := locate(name)) is None:
            hub.fetch_settings(name, folder := scratch)
        else:
            for file in filter(Path.is_file, map(folder.joinpath, hub.SETTINGS)):
                shutil.copyfile(file, scratch / file.name)
        config = _read_config(utils, folder)
        with explaining(f"cannot build {name}"):
            if config.get("model_file"):
                raise AutotuneError("its architecture is code in its folder, which is never run")
            stored = without_weights.stored_format(scratch)
            sighted = sighted or _needs_mlx_vlm(config)
            packing = None if packing == stored.packing else packing
            # Weights that are packed already cannot show what another format would be.
            loadable = not layers and not (packing and stored.settings)
            if loadable and (loaded := _load(name, folder, scratch, note, sighted)):
                whole = loaded[0].whole() if sighted else loaded[0]
                if dtype:
                    without_weights.cast(whole, dtype)
                if packing and sighted:
                    vision.quantize(whole, packing, {})
                elif packing:
                    without_weights.quantize(loaded[0], packing)
                return _marked(loaded[0], config), loaded[1]
            dtype, guess = (dtype, None) if dtype else without_weights.likely_dtype(config, stored)
            config = without_weights.with_layers(config, *layers) if layers else config
            make = vision.from_config if sighted else partial(without_weights.from_config, scratch)
            model = make(config, stored, dtype, packing)
    if guess:
        note(f"{name}: the model is taken to be {dtype}, {guess}; if it is not, give --dtype")
    return _marked(model, config), False


def _needs_mlx_vlm(config: Config) -> bool:
    """Say whether mlx-vlm has this architecture, and mlx-lm does not."""
    from mlx_lm import utils

    try:
        utils._get_classes(config)
    except ValueError as error:
        if config.get("vision_config") and not vision.is_installed():
            raise AutotuneError(
                f"{describe(error)} by mlx-lm, and {vision.NOT_INSTALLED}"
            ) from None
        return vision.knows(config)
    return False


def _load(
    name: str, folder: Path, scratch: Path, note: Note, sighted: bool
) -> tuple[Any, bool] | None:
    """Load the model from its weights, or failing that from their headers on the hub."""
    from mlx_lm import utils

    cause = None
    if files := sorted(folder.glob(_WEIGHTS)):
        try:
            return vision.load(folder) if sighted else utils.load_model(folder, lazy=True)[0], True
        except (OSError, ValueError, RuntimeError, LookupError) as error:
            cause = _unusable(folder, files) or describe(error)
    if _own_folder(name) is None and not sighted:
        try:
            return without_weights.from_headers(scratch, hub.fetch_headers(name, scratch)), False
        except (OSError, ValueError, RuntimeError, LookupError) as error:
            cause = describe(error)
    if cause:
        note(f"{name}: its config stands in for its weights ({cause})")
    return None


def _unusable(folder: Path, files: list[Path]) -> str | None:
    """Look for the usual reasons why a folder's weights do not load."""
    for file in filter(Path.is_file, files):
        with file.open("rb") as stream:
            if stream.read(24).startswith(b"version https://git-lfs"):
                return f"{file.name} is a Git LFS pointer"
    shards = files[0].stem.rpartition("-of-")[2]
    if shards.isdecimal() and (present := sum(map(Path.is_file, files))) < int(shards):
        return f"only {present} of its {int(shards)} shards are in {folder}"
    return None


def label(name: str, model: Any) -> str:
    """Add a model's architecture and format to its name, as in `models/4bit (llama, 4-bit)`."""
    sizes: Counter[str] = Counter()
    for layer in model.modules():
        if isinstance(weight := layer.get("weight"), mx.array):
            mode = getattr(layer, "mode", None) if "scales" in layer else None
            kind = f"{layer.bits}-bit" if mode == "affine" else mode or str(weight.dtype)
            sizes[kind.removeprefix("mlx.core.")] += weight.nbytes
    whole = model.whole() if isinstance(model, vision.TextOnly) else model
    architecture = type(whole).__module__.rpartition(".")[2]
    details = [architecture, *(kind for kind, _ in sizes.most_common(1))]
    return f"{name.rstrip('/')} ({', '.join(details)})"


def _marked(model: Any, config: Config) -> Any:
    if config.get("vision_config"):
        model.config_has_vision = True
    return model


def has_vision(model: Any) -> bool:
    """Say whether the config that a model was built from has a tower, which mlx-lm drops."""
    return hasattr(model, "config_has_vision")


def longest_context(model: Any) -> int | None:
    """Return the most tokens that the model's config allows, if it says."""
    sections = (getattr(module, "args", None) for module in (model, *model.children().values()))
    names = ("n_positions", "max_position_embeddings")
    stated = (getattr(section, name, None) for section in sections for name in names)
    return next((count for count in stated if isinstance(count, int)), None)


@contextmanager
def explaining(failure: str) -> Iterator[None]:
    """Turn whatever an architecture's code raises into one line that says what to do instead."""
    try:
        yield
    except Exception as error:
        raise AutotuneError(f"{failure} ({describe(error)}); {RECORD_INSTEAD}") from None


def describe(error: Exception) -> str:
    """Put an error of mlx-lm's in one line."""
    line = (str(error).strip().splitlines() or [""])[0].rstrip(".:")
    if missing := re.search(r"(?:Args|Config)\.__init__\(\) missing .*?: (.*)", line):
        return f"its config lacks {missing[1]}"
    if isinstance(error, KeyError):
        return f"the key {line} is missing"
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
