"""Makes a Linux process look like a Mac, whose GPU is the CPU and the simulator."""

import os
import platform
import random
import zlib
from dataclasses import replace
from pathlib import Path

from tests.metalsim.kernel import metal_kernel

# A base M1. The matrix units came with generation 17.
_ARCHITECTURE, _NAX_GENERATION = "applegpu_g13g", 17


class _Native:
    """A function that the product takes for MLX's own, and not for a program's hook."""

    __module__ = "nanobind"

    def __init__(self, function):
        self._function = function

    def __call__(self, *arguments, **keywords):
        return self._function(*arguments, **keywords)


def environment(folder, gigabytes=8, architecture=_ARCHITECTURE):
    """Variables under which any Python process is such a Mac, with its cache in `folder`."""
    here = Path(__file__).parent
    path = [here / "startup", here.parents[1], os.environ.get("PYTHONPATH")]
    return os.environ | {
        "SIMULATED_MAC": f"{gigabytes} {architecture}",
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
        "MLX_AUTOTUNE_CACHE": str(Path(folder, "cache")),
    }


def change_mlx(mx):
    """Answer as MLX and Python do on macOS 26.2."""
    gigabytes, architecture, *_ = *os.environ["SIMULATED_MAC"].split(), _ARCHITECTURE
    memory = int(float(gigabytes) * 2**30)
    info = {
        "device_name": "Simulated Mac",
        "architecture": architecture,
        "memory_size": memory,
        # A small Mac lets its GPU use two thirds of the memory.
        "max_recommended_working_set_size": memory * 2 // 3,
        "max_buffer_length": memory // 2,
    }
    mx.set_default_device(mx.cpu)
    mx.gpu = mx.cpu
    mx.device_info = mx.metal.device_info = _Native(lambda device=None: dict(info))
    mx.metal.is_available = _Native(lambda: True)
    mx.metal.is_nax_available = _Native(lambda: int(architecture[-3:-1]) >= _NAX_GENERATION)
    mx.fast.metal_kernel = _Native(metal_kernel)
    # Darwin's version. Told that the system is Darwin, other libraries would load its frameworks.
    platform.release = lambda: "25.2.0"


def change_timer(harness):
    """Give every search made-up times, since a simulated kernel would always lose."""
    own = harness.for_backend
    harness.for_backend = lambda backend=None: replace(
        own(backend), timer=made_up_timer, ceilings=made_up_ceilings
    )


def change_race(sampling):
    """Let a race take its steps, but give it made-up times, by which a replayed step is fastest."""
    own = sampling.Run.seconds

    def seconds(run, *arguments):
        own(run, *arguments)
        return (0.1 if run.why_not_replayed else 0.09) * random.uniform(0.999, 1.001)

    sampling.Run.seconds = seconds


def change_provenance(provenance):
    """On a Mac a kernel's call is MLX's C++, so the simulator's Python is no part of a step."""
    own, here = provenance.is_beside_the_step, str(Path(__file__).parent)

    def is_beside_the_step(frame):
        files = (each.f_code.co_filename for each in provenance._stack(frame))
        return any(file.startswith(here) for file in files) or own(frame)

    provenance.is_beside_the_step = is_beside_the_step


def made_up_timer(inputs, contender):
    """Metal kernels take 40 to 60 us, each config always the same, and all else 100 us."""
    config = contender.config
    spread = zlib.crc32(str(config).encode()) % 20
    time_us = 40 + spread if config.family.startswith("metal_") else 100
    return lambda: time_us * random.uniform(0.999, 1.001)


def made_up_ceilings(backend):
    from autotune.ops.ceilings import Ceilings

    return Ceilings(bandwidth=1e12, flops=1e14, launch_us=1.0)
