"""Hands a compiled kernel to the runtime, and raises what it finds."""

import ctypes
import mmap
import warnings
from collections.abc import Sequence
from ctypes import POINTER, Structure, c_bool, c_char, c_char_p, c_uint32, c_uint64, c_void_p
from functools import cache
from pathlib import Path

from tests.metalsim import toolchain
from tests.metalsim.buffers import ALIGNMENT, Buffer
from tests.metalsim.errors import SimulatorError, SimulatorWarning, quoting
from tests.metalsim.lines import source_lines

PROCESSOR_SECONDS = 120


# These four mirror runtime/runtime.h.
class _Finding(Structure):
    _fields_ = (
        ("kind", c_char * 32),
        ("message", c_char * 400),
        ("depth", c_uint64),
        ("frames", c_uint64 * 32),
    )


class _Report(Structure):
    _fields_ = (
        ("image", c_uint64),
        ("finished", c_uint64),
        ("error", _Finding),
        ("warning", _Finding),
    )


class _Buffer(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("data", c_void_p),
        ("size", c_uint64),
        ("origin", c_uint64),
        ("misalignment", c_uint64),
        ("item_size", c_uint64),
        ("output", c_bool),
        ("initialised", c_bool),
    )


class _Launch(Structure):
    _fields_ = (
        ("library", c_char_p),
        ("buffers", POINTER(_Buffer)),
        ("report", POINTER(_Report)),
        ("buffer_count", c_uint32),
        ("seconds", c_uint32),
        ("grid", c_uint32 * 3),
        ("group", c_uint32 * 3),
    )


def launch(
    library: Path,
    source: str,
    buffers: Sequence[Buffer],
    grid: tuple[int, int, int],
    threadgroup: tuple[int, int, int],
) -> None:
    """Run the kernel, which fills the output buffers."""
    report = _Report.from_buffer(mmap.mmap(-1, ctypes.sizeof(_Report)))
    table = (_Buffer * len(buffers))(*map(_describe, buffers))
    request = _Launch(
        bytes(library), table, ctypes.pointer(report), len(buffers), PROCESSOR_SECONDS
    )
    request.grid, request.group = grid, threadgroup
    _runtime().sim_launch(ctypes.byref(request))

    def explain(finding: _Finding) -> str:
        # A frame holds the address after its call, which can belong to the next line.
        calls = [frame - report.image - 1 for frame in finding.frames[: finding.depth]]
        return quoting(finding.message.decode(), source, source_lines(library, calls))

    if report.error.kind:
        raise SimulatorError(report.error.kind.decode(), explain(report.error))
    if not report.finished:
        raise SimulatorError("crash", "the kernel's process did not start, or was killed")
    if report.warning.kind:
        warnings.warn(explain(report.warning), SimulatorWarning, stacklevel=3)


def _describe(buffer: Buffer) -> _Buffer:
    low, high = buffer.extent
    return _Buffer(
        name=buffer.name.encode(),
        data=buffer.data.ctypes.data + low,
        size=high - low,
        origin=-low,
        misalignment=(buffer.misalignment + low) % ALIGNMENT,
        item_size=buffer.data.itemsize,
        output=buffer.output,
        initialised=buffer.initialised,
    )


@cache
def _runtime() -> ctypes.CDLL:
    # Kernels and the runtime link against nothing, and find libm in this process.
    ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(str(toolchain.runtime()))
