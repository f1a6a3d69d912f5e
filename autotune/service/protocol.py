"""Defines what the service and its clients share: limits, the token, and names of devices."""

import ipaddress
import os
import socket

import psutil

from autotune.backends.backend import Backend
from autotune.errors import AutotuneError
from autotune.ops.problem import Problem

TOKEN_VARIABLE = "MLX_AUTOTUNE_TOKEN"
MOST_BODY_BYTES = 2**20
MOST_UPLOAD_BYTES = 16 * 2**20
# For a whole body to arrive, and for each next piece of it.
BODY_SECONDS, STALL_SECONDS = 120.0, 15.0
MOST_PROBLEMS = 1000
MOST_TRIALS = 1000
MOST_OPEN_JOBS = 100
LARGEST_SIZE = 2**20
# A cube with sides of 16,384.
MOST_FLOPS = 2**43


def token() -> str | None:
    text = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (text.isascii() and text.isprintable()):
        raise AutotuneError(f"{TOKEN_VARIABLE} must be printable ASCII")
    return text or None


def is_loopback(host: str) -> bool:
    """Tell whether a host is loopback. Any name but localhost may later resolve elsewhere."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def seat() -> str:
    """Name this physical device, where `Device` names only its kind."""
    return f"{socket.gethostname()}/{os.environ.get('CUDA_VISIBLE_DEVICES', '0').split(',')[0]}"


def is_running(pid: int) -> bool:
    """Tell whether a process of this machine is alive. One that ended may keep its number."""
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return isinstance(error, psutil.AccessDenied)


def check_shape(problem: Problem, backend: Backend) -> None:
    """Raise unless a service on this device accepts a problem of this size."""
    # The program that `run` starts must not wait for NumPy to load.
    from autotune.measure.inputs import check_fits

    if any(type(size) is int and size > LARGEST_SIZE for size in problem.to_record().values()):
        raise AutotuneError(f"{problem} has a size past the service's limit of {LARGEST_SIZE:,}")
    if problem.compiled.flops > MOST_FLOPS:
        raise AutotuneError(f"{problem} is past the service's limit of {MOST_FLOPS:.1e} FLOPs")
    check_fits(problem, backend)
