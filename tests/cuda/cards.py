"""Back ends for the CUDA tests: cards described without being present, and one that runs."""

import sys
from dataclasses import replace

import mlx.core as mx
import pytest

from autotune import backends
from autotune.backends.backend import Backend, Limits
from autotune.backends.device import Device, Environment


def card(name, architecture, cores, shared_bytes):
    return Backend(
        Device("cuda", name, architecture, cores),
        Environment(mx.__version__, driver="CUDA 13"),
        Limits(2**36, 50 * 2**20, shared_bytes, 1024),
    )


H100 = card("H100", "sm_90", 132, 227 * 1024)
A100 = card("A100", "sm_80", 108, 163 * 1024)
RTX_4090 = card("RTX 4090", "sm_89", 128, 99 * 1024)
T4 = card("T4", "sm_75", 40, 64 * 1024)

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="CUDA tools need Linux")
_emulated = pytest.mark.skipif(mx.cuda.is_available(), reason="the real GPU runs these instead")
WHERE = [
    pytest.param("gpu", marks=pytest.mark.gpu),
    pytest.param("emulator", marks=[needs_linux, _emulated]),
]


def skip_unless_it_runs(name, backend):
    if name == "cuda_warpgroup" and backend.device.architecture != "sm_90":
        pytest.skip("needs a Hopper GPU")


def running(where, name=None):
    """A back end that runs kernels. It claims one core, so that small problems get every tile."""
    from tests.cuda import emulator

    found = backends.current() if where == "gpu" else replace(H100, launcher=emulator.launch)
    skip_unless_it_runs(name, found)
    return replace(found, device=replace(found.device, cores=1), poison=True)
