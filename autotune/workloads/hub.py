"""Fetches a model's settings and tensor headers from the Hugging Face hub, without its weights.

Nothing is written to the user's cache. A download there would move `refs/main` to a snapshot that
has no weights, and mlx-lm could then no longer load the model offline.
"""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from autotune.errors import AutotuneError

# Each tensor's safetensors dtype and shape, by its name.
Headers = dict[str, tuple[str, list[int]]]

# The files that mlx-lm's loader reads a model's shape and format from. ModelOpt writes the second.
SETTINGS = ("config.json", "hf_quant_config.json")

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_CONNECTIONS = 16


def cached(name: str) -> Path | None:
    """Find the snapshot that mlx-lm would load offline, if it has a config."""
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json")
    except (OSError, ValueError):
        return None
    return Path(config).parent if isinstance(config, str) else None


def fetch_settings(name: str, folder: Path) -> None:
    """Download the model's config.json into `folder`, and its other settings if it has any."""
    from huggingface_hub.errors import EntryNotFoundError

    try:
        _download(name, SETTINGS[0], folder)
        for file in SETTINGS[1:]:
            with suppress(EntryNotFoundError):
                _download(name, file, folder)
    except Exception as error:  # The hub's client raises those of its HTTP library too.
        raise AutotuneError(f"{name} is no folder, and {_cause(error)}") from None


def fetch_headers(name: str, folder: Path) -> Headers:
    """List the model's tensors, which takes only the first bytes of each weight file."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import EntryNotFoundError

    def header(file: str) -> Headers:
        tensors = HfApi().parse_safetensors_file_metadata(name, file).tensors
        return {key: (tensor.dtype, tensor.shape) for key, tensor in tensors.items()}

    try:
        try:
            index = json.loads(_download(name, _INDEX, folder).read_bytes())
            files = sorted(set(index["weight_map"].values()))
        except EntryNotFoundError:
            files = [_SINGLE]
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            return {key: kind for found in pool.map(header, files) for key, kind in found.items()}
    except Exception as error:
        raise AutotuneError(_cause(error, "safetensors weights")) from None


def _download(name: str, file: str, folder: Path) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import tqdm

    class Silent(tqdm):
        def __init__(self, *arguments: object, **keywords: object) -> None:
            super().__init__(*arguments, **keywords | {"disable": True})

    with TemporaryDirectory() as cache:
        fetched = hf_hub_download(name, file, cache_dir=cache, tqdm_class=Silent)
        return Path(shutil.copyfile(fetched, folder / file))


def _cause(error: BaseException, wanted: str = "config.json") -> str:
    from huggingface_hub import errors

    # A download that fails before it begins reports only that the cache lacks the file.
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    match error:
        case errors.GatedRepoError():
            return "it is gated on the hub: accept its terms there, then run `hf auth login`"
        case errors.RepositoryNotFoundError():
            return "the hub has no such model; if it is private, run `hf auth login`"
        case errors.OfflineModeIsEnabled():
            return "HF_HUB_OFFLINE forbids asking the hub"
        case errors.EntryNotFoundError():
            return f"the hub has no {wanted} for it"
        case errors.HFValidationError():
            return "it cannot be the name of a model on the hub"
        case errors.HfHubHTTPError():
            return f"the hub answered {error.response.status_code} {error.response.reason_phrase}"
    line = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
    return f"the hub did not give its {wanted} ({line})"
