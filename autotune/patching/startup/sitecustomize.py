"""Patches MLX in each process under `mlx-autotune run`. Python imports this as it starts.

It may be any Python, with or without MLX, so this does nothing until the program imports MLX.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FOLDER = __file__.rpartition("/")[0]
# The packages of lm/frontends.py.
_MODELS = ("mlx_lm.models.", "mlx_vlm.models.", "mlx_audio.lm.models.")
# The last two are those of patching/samplers.py.
_HOOKED = ("mlx.core", "mlx.nn", "autotune", "mlx_lm.sample_utils", "mlx_vlm.sample_utils")


class _Watcher:
    """Calls `under_run.attach` after each import of MLX or of a model, once all are whole."""

    def __init__(self) -> None:
        self.loading = 0

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _HOOKED and not name.startswith(_MODELS):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
        spec = next((spec for spec in specs if spec is not None), None)
        # A loader with a name serves that module alone.
        if spec is not None and getattr(spec.loader, "name", None) == name:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        def exec_module(module: Any) -> None:
            del loader.exec_module
            self.loading += 1
            try:
                loader.exec_module(module)
                if self.loading == 1 and "mlx.core" in sys.modules:
                    self._attach()
            finally:
                self.loading -= 1

        loader.exec_module = exec_module

    def _attach(self) -> None:
        try:
            from autotune.patching import under_run

            under_run.attach()
        except Exception as error:  # Whatever is wrong with us, the program must run.
            sys.meta_path.remove(self)
            print(f"mlx-autotune: {sys.executable} runs unpatched ({error})", file=sys.stderr)


def _is_our_child() -> bool:
    """Tell whether this is one of our processes that time kernels or follow a service."""
    words = getattr(sys, "orig_argv", [])[1:4]
    return words[:2] == ["-P", "-c"] and words[-1].startswith("from autotune.")


def _run_the_hidden_one() -> None:
    """Import the sitecustomize that Python would have found without this one."""
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
if not _is_our_child():
    sys.meta_path.insert(0, _Watcher())
_run_the_hidden_one()
