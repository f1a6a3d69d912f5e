"""Programs that test_simulated_mac.py runs on a simulated Mac. Each prints its result as JSON."""

import json
import re
import sys
from pathlib import Path

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

import autotune
from tests.compiler.joining import NO_FUSE, set_compile_mode
from tests.lm import architectures, every_architecture
from tests.lm.twins import Twins
from tests.metalsim import kernel

_KERNEL = re.compile(r"void custom_kernel_(\w+)\(.*?\) \{\n(.*)\n\}\n", re.DOTALL)


def watch_launches():
    """Give a list that gains the name and the body of each kernel that the simulator runs."""
    launched, own = [], kernel.launch

    def launch(binary, source, *arguments):
        launched.append(_KERNEL.search(source).groups())
        own(binary, source, *arguments)

    kernel.launch = launch
    return launched


def decode(prompt, steps, *folders):
    """Decode with each folder's model, and describe its last step."""
    launched, found = watch_launches(), {}
    for folder in map(Path, folders):
        config = json.loads((folder / "config.json").read_text())
        model = architectures.build(folder.name, mx.float16, bits=4, **config)
        cache, logits, before = make_prompt_cache(model), [], autotune.stats()["replayed"]
        mx.eval(model(mx.arange(int(prompt))[None] % 96, cache=cache))
        for token in range(int(steps)):
            launched.clear()
            logits += model(mx.array([[token]]), cache=cache)[0, -1].tolist()
        replayed = autotune.stats()["replayed"] - before
        found[folder.name] = {"logits": logits, "replayed": replayed, "kernels": dict(launched)}
    return found


def replay(*names):
    """Compare each architecture's replayed steps with stock's, and list the kernels of both."""
    set_compile_mode(NO_FUSE)
    launched, found = watch_launches(), {}
    for name in names:
        twins = Twins(every_architecture.build(name), prompt=3, tolerance=1e-3)
        twins.replays(1, 3, 1)
        found[name] = []
        for step, cache in ((twins.model, twins.ours), (twins.stock, twins.theirs)):
            launched.clear()
            mx.eval(step(mx.array([[1]]), cache=cache))
            found[name].append(dict(launched))
    return found


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
