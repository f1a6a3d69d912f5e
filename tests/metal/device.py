"""The Metal back end that the tests run on: a Mac's own GPU, or else the simulator."""

from dataclasses import replace
from functools import cache

import mlx.core as mx

from autotune.backends import metal
from autotune.backends.backend import Backend, Limits
from autotune.backends.device import Device, Environment
from autotune.backends.launch import run


def described(cores=16):
    """A Metal back end to plan and judge for, on any machine. It stands for an M5."""
    return Backend(
        Device("metal", "Metal simulator", "applegpu_g17s", cores),
        Environment(mlx=mx.__version__, os="macOS 26"),
        Limits(2**33, 2**10, metal.SHARED_BYTES, metal.THREADS, metal.BATCH_SECONDS),
    )


@cache
def backend():
    """Outputs are poisoned, so that an element left unwritten cannot pass."""
    if mx.metal.is_available():
        return replace(metal.detect(), poison=True)
    from tests.metalsim import launcher

    return replace(described(), launcher=launcher, poison=True)


def launch_on(backend, launch, **changes):
    """Run a launch where `backend` would, with some fields of its kernel changed."""
    kernel = replace(launch.kernel, backend=backend, **changes)
    return run(launch._replace(kernel=kernel))
