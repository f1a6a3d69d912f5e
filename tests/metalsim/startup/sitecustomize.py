"""Makes this process a simulated Mac if SIMULATED_MAC is set. See docs/simulator.md.

Nothing happens until the program imports MLX, so that `mlx-autotune run` starts as it would.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path

# The function of tests/metalsim/mac.py that changes each module once it has loaded.
_CHANGES = {
    "mlx.core": "change_mlx",
    "autotune.measure.harness": "change_timer",
    "autotune.bench.sampling": "change_race",
    "autotune.lm.provenance": "change_provenance",
}


class _Finder:
    def find_spec(self, name, path=None, target=None):
        if name not in _CHANGES or (spec := PathFinder.find_spec(name, path)) is None:
            return None

        class Loader(type(spec.loader)):
            def exec_module(self, module):
                super().exec_module(module)
                getattr(import_module("tests.metalsim.mac"), _CHANGES[name])(module)

        spec.loader = Loader(name, spec.origin)
        return spec


if os.environ.get("SIMULATED_MAC"):
    sys.path.append(str(Path(__file__).parents[3]))
    # Homebrew's Python names its own folder through a link, but loads modules from the real one.
    sys.base_prefix = f"/proc/self/root{sys.base_prefix}"
    # After the finder of `run`, which must patch a module that is already changed.
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder())
