"""The drop-in for `mx.fast.metal_kernel`."""

import ctypes
import json
import math
import os
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import mlx.core as mx

from tests.metalsim import buffers, toolchain, translate
from tests.metalsim.errors import SimulatorError
from tests.metalsim.launch import launch

MAX_THREADS = 1024
MAX_BUFFERS = 31

# As they were before any patching.
_metal_kernel, _export_function = mx.fast.metal_kernel, mx.export_function
_adopting = threading.Lock()


def metal_kernel(*arguments: Any, **keywords: Any) -> Callable[..., list[mx.array]]:
    """Takes the arguments of `mx.fast.metal_kernel`, and returns a kernel that is simulated."""
    return partial(_call, _metal_kernel(*arguments, **keywords))


def launcher(call: Any) -> list[mx.array]:
    """Simulate one of the product's launches. This is the simulator's `Backend.launcher`."""
    return metal_kernel(**call.kernel.definition)(**call.kernel.call_arguments(call))


def evaluated(array: mx.array) -> mx.array:
    """Evaluate an array. MLX reports a kernel's fault as a RuntimeError; this restores its kind."""
    try:
        mx.eval(array)
    except RuntimeError as error:
        raise SimulatorError(*str(error).split(": ", 1)) from None
    return array


def _call(real: Any, *, stream: Any = None, **keywords: Any) -> list[mx.array]:
    outputs: list[mx.array] = []

    def make(unused: mx.array) -> mx.array:
        outputs.extend(real(**keywords))
        return unused

    # Without Metal, MLX makes a kernel's primitive only while it exports a function.
    _export_function(lambda event: None, make, mx.array(0))
    # After its object header, a nanobind instance holds the offset of its C++ value.
    header = id(outputs[0])
    value = header + ctypes.c_int32.from_address(header + object.__basicsize__).value
    with _adopting:
        if code := _primitive().adopt(ctypes.c_void_p(value), _evaluate):
            raise OSError(code, os.strerror(code))
    return outputs


@cache
def _primitive() -> ctypes.CDLL:
    return ctypes.CDLL(str(toolchain.primitive()))


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_size_t)
def _evaluate(source: bytes, described: bytes, message: int, capacity: int) -> None:
    """Called from inside `mx.eval`, so it must use no operation of MLX."""
    try:
        _simulate(source.decode(), **json.loads(described))
    except BaseException as error:  # No exception can cross into C++.
        text = str(error) if isinstance(error, SimulatorError) else f"crash: {error!r}"
        (ctypes.c_char * capacity).from_address(message).value = text.encode()[: capacity - 1]


def _simulate(
    source: str,
    inputs: list[dict[str, Any]],
    outputs: list[dict[str, Any]],
    grid: list[int],
    threadgroup: list[int],
    copies_views: bool,
    fill: str | None,
) -> None:
    names = translate.buffer_names(source)
    _check_limits(grid, threadgroup, len(names))
    bound: list[buffers.Buffer] = []
    for array in inputs:
        bound += buffers.of_input(names[len(bound) :], buffers.Array(**array), copies_views)
    value = None if fill is None else float.fromhex(fill)
    results = zip(names[len(bound) :], (buffers.Array(**a) for a in outputs), strict=True)
    written = [(buffers.of_output(name, array, value), array) for name, array in results]
    bound += [buffer for buffer, _ in written]
    launch(toolchain.build(source), source, bound, tuple(grid), tuple(threadgroup))
    for buffer, array in written:
        buffers.deliver(buffer, array)


def _check_limits(grid: list[int], threadgroup: list[int], buffer_count: int) -> None:
    if min(threadgroup) < 1 or math.prod(threadgroup) > MAX_THREADS:
        raise SimulatorError(
            "limit", f"threadgroup {tuple(threadgroup)} must have 1 to {MAX_THREADS} threads"
        )
    if min(grid) < 0:
        raise SimulatorError("limit", f"grid {tuple(grid)} has a negative size")
    if buffer_count > MAX_BUFFERS:
        raise SimulatorError("limit", f"{buffer_count} buffers exceed {MAX_BUFFERS}")
