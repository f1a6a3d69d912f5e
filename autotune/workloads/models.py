"""Builds an mlx-lm model lazily: from its weights, or else their headers, or else its config."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mlx.nn as nn

from autotune import locations
from autotune.errors import AutotuneError
from autotune.ops.formats import Quantization
from autotune.workloads import from_config, from_headers, hub
from autotune.workloads.from_config import Config
from autotune.workloads.values import parse_dtype

RECORD_INSTEAD = (
    "record its shapes with `mlx-autotune run --record FILE -- COMMAND`, "
    "then use `tune --workload FILE`"
)
Note = Callable[[str], None]

_WEIGHTS = "model*.safetensors"


def locate(name: str) -> Path | None:
    """The folder with the model's config.json; None for a hub name that is not in the cache."""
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
    layers: int | None = None,
) -> tuple[nn.Module, bool]:
    """The model, with nothing evaluated, and whether its weights are its own or are random.

    `dtype` and `packing` take the place of the model's own, as `mlx_lm.convert` would do it.
    `note` is told of each guess. With `layers`, it has only that many, and random weights.
    """
    dtype = dtype and parse_dtype(dtype)
    try:
        from mlx_lm import utils
    except ImportError as error:
        raise AutotuneError(f"--model needs mlx-lm ({error}); install the lm extra") from None
    with TemporaryDirectory() as scratch:
        if (folder := locate(name)) is None:
            hub.fetch_config(name, folder := Path(scratch))
        config = _read_config(utils, folder)
        try:
            own = from_config.scheme_of(config)
            changed = packing is not None and packing != from_config.default_format(own)
            # Weights that are packed already cannot show what another format would be.
            unloaded = layers or (changed and own)
            model, real = (None, False) if unloaded else _load(name, folder, config, note)
            config = from_config.with_layers(config, layers) if layers else config
            if as_loaded := model is not None:
                from_config.cast(model, dtype)
            else:
                model = from_config.build(config, dtype, lambda guess: note(f"{name}: {guess}"))
            if changed or not as_loaded:
                from_config.quantize(model, packing.keywords if packing and changed else own)
        except Exception as error:  # An architecture's code may raise anything at a config.
            cause = describe(error)
            raise AutotuneError(f"cannot build {name} ({cause}); {RECORD_INSTEAD}") from None
    return model, real


def _load(name: str, folder: Path, config: Config, note: Note) -> tuple[Any, bool]:
    """The model as mlx-lm loads it, or None; and whether it has its own weights."""
    from mlx_lm import utils

    cause = None
    if config.get("model_file"):
        return None, False
    if files := sorted(folder.glob(_WEIGHTS)):
        try:
            return utils.load_model(folder, lazy=True)[0], True
        except (OSError, ValueError, RuntimeError, LookupError) as error:
            cause = _unusable(folder, files) or describe(error)
    if _own_folder(name) is None:
        try:
            with TemporaryDirectory() as scratch:
                (Path(scratch) / "config.json").write_bytes((folder / "config.json").read_bytes())
                headers = hub.fetch_headers(name, Path(scratch))
                return from_headers.build(Path(scratch), headers), False
        except (OSError, ValueError, RuntimeError, LookupError) as error:
            cause = describe(error)
    if cause:
        note(f"{name}: its config stands in for its weights ({cause})")
    return None, False


def _unusable(folder: Path, files: list[Path]) -> str | None:
    """The usual reasons why a folder's weights do not load."""
    for file in filter(Path.is_file, files):
        with file.open("rb") as stream:
            if stream.read(24).startswith(b"version https://git-lfs"):
                return f"{file.name} is a Git LFS pointer"
    shards = files[0].stem.rpartition("-of-")[2]
    if shards.isdecimal() and (present := sum(map(Path.is_file, files))) < int(shards):
        return f"only {present} of its {int(shards)} shards are in {folder}"
    return None


def longest_context(model: Any) -> int | None:
    """The most tokens that the model's config allows, if it says."""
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
    """The first line of an error that is not ours."""
    line = (str(error).strip().splitlines() or [""])[0].rstrip(".:")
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
