"""Compiles CUDA source to machine code with NVRTC, through a disk cache. It needs no GPU.

`mx.fast.cuda_kernel` would compile each variant again in every process, and far more slowly.
"""

import contextlib
import hashlib
import tempfile
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from autotune import locations
from autotune.backends.backend import CompileError

OPTIONS = ("--std=c++17", "-default-device", "-w")
_DIGEST_BYTES = 32
# Is given each missing file, with the work that makes it. It may raise, and do that work later.
deferring: ContextVar[Callable[[Path, Callable[[], bytes]], None] | None] = ContextVar(
    "deferring", default=None
)


def cubin(source: str, architecture: str, driver: str) -> bytes:
    """Return machine code for `architecture`, such as "sm_90". Each major driver has a cache."""
    name = hashlib.sha256(source.encode()).hexdigest()[:32]
    folder = f"{driver} {architecture}".lower().replace(" ", "-")
    path = locations.cache() / folder / f"{name}.cubin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        # Damaged machine code would fail only at evaluation, too late to fall back.
        if hashlib.sha256(stored[:-_DIGEST_BYTES]).digest() == stored[-_DIGEST_BYTES:]:
            return stored[:-_DIGEST_BYTES]
    if defer := deferring.get():
        defer(path, partial(cubin, source, architecture, driver))
    binary = _compile(source, architecture)
    # Without a writable cache the kernel is merely compiled again next time.
    with contextlib.suppress(OSError):
        _store(path, binary + hashlib.sha256(binary).digest())
    return binary


def _store(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as unfinished:
        unfinished.write(data)
    Path(unfinished.name).replace(path)


def _compile(source: str, architecture: str) -> bytes:
    try:
        from cuda.bindings import nvrtc

        status, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    except (ImportError, RuntimeError, OSError) as error:
        raise CompileError(
            f"NVRTC is missing; install the cuda12 or cuda13 extra: {error}"
        ) from None
    options = [f"--gpu-architecture={architecture}", *OPTIONS]
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise CompileError(log.decode(errors="replace").rstrip("\0\n") or str(status))
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, size_of: Any, fill: Any) -> bytes:
    # The bindings write into whatever they are given, so it must not be an immutable `bytes`.
    buffer = bytearray(size_of(program)[1])
    fill(program, buffer)
    return bytes(buffer)
