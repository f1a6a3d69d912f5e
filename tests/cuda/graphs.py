"""Runs a planned stretch in the emulator, over memory laid out exactly as the plan says."""

import math

import mlx.core as mx
import numpy as np

from autotune.backends import cuda_graph
from autotune.compiler import executor
from autotune.lm import caches
from tests.cuda import emulator


def _bytes(array):
    return np.array(mx.contiguous(array).reshape(-1).view(mx.uint8))


def _aligned(data):
    room = np.empty(data.size + 256, np.uint8)
    start = -room.ctypes.data % 256
    room[start : start + data.size] = data
    return room[start : start + data.size]


def emulate(monkeypatch):
    """Put the emulator in the driver's place. Gives the list of the stretches that have run."""
    ran = []

    def executable(backend, stretch, watch):
        def run(*inputs):
            ran.append(stretch)
            new = (np.full(math.prod(s) * d.size, 0xFF, np.uint8) for s, d in stretch.outputs)
            buffers = [*map(_aligned, (*map(_bytes, (*stretch.constants, *inputs)), *new))]
            for launch, pointers, _ in stretch.launches:
                arrays = [buffers[slot][offset:] for slot, offset, _ in pointers]
                emulator.run(launch, arrays[: -len(launch.shapes)], arrays[-len(launch.shapes) :])
            made = zip(buffers[-len(stretch.outputs) :], stretch.outputs, strict=True)
            return [mx.array(data).view(dtype).reshape(shape) for data, (shape, dtype) in made][1:]

        return run

    monkeypatch.setattr(cuda_graph, "Executable", executable)
    monkeypatch.setattr(cuda_graph, "are_dense", lambda backend, arrays: [True] * len(arrays))
    monkeypatch.setattr(caches, "on_cuda", lambda: True)
    # The emulator needs its inputs' values, so each part is built from its graph anew.
    monkeypatch.setattr(executor, "compiled", lambda graph: lambda *a: executor.build(graph, a))
    return ran
