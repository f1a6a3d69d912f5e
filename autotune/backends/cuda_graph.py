"""Runs a stretch of our launches as one CUDA graph, in order with MLX's own work.

Python has no handle on MLX's stream, so the graph runs on another, and the two take turns. MLX
launches feeds, which write the addresses of the inputs and of new results to a table. The graph
waits for them, and then MLX's stream waits for the graph. Each waits only for work that has been
submitted already, since streams share the card's queues.
"""

import ctypes
import os
import struct
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import mlx.core as mx

from autotune.backends import cuda
from autotune.backends.backend import Backend, Shape
from autotune.backends.launch import Launch

# `State` and `table_at` in graph_state.cuh.
_IDLE, _FED, _DONE, _TABLE_START = 0, 1, 2, 128
MOST_SLOTS = 2**16
# Before CUDA 12.1 a kernel's parameters must fit in 4,096 bytes.
_FEED_POINTERS = 496
# MLX keeps an array of up to 8 bytes in the host's memory, where the card is slow to write.
_TOKEN = (4,), mx.uint32

# Gives something whose `read()` changes when any of these arrays moves in memory, or else None.
Watch = Callable[[Sequence[mx.array]], Any]


class Pointer(NamedTuple):
    """One array that a launch is handed.

    Attributes:
        slot: Its buffer's place among a stretch's constants, then inputs, then outputs.
        wanted_early: How many of its bytes to bring to L2 while the launch before still runs.
    """

    slot: int
    offset: int = 0
    wanted_early: int = 0


class Placed(NamedTuple):
    """A launch whose inputs and outputs are pointers.

    Attributes:
        overlaps: Whether it may start before the launch before it has ended.
    """

    launch: Launch
    pointers: Sequence[Pointer]
    overlaps: bool


@dataclass(frozen=True, slots=True)
class Stretch:
    """Launches that run in order, with nothing between them. Every array is dense.

    Attributes:
        inputs: How many arrays it is given at each run.
        outputs: The shape and dtype of a scratch buffer, and then of each result.
    """

    launches: Sequence[Placed]
    constants: Sequence[mx.array]
    inputs: int
    outputs: Sequence[tuple[Shape, mx.Dtype]]


def _driver() -> Any:
    from cuda.bindings import driver

    return driver


def _checked(returned: tuple[Any, ...]) -> Any:
    if returned[0]:
        raise RuntimeError(f"the CUDA driver failed with {returned[0].name}")
    return returned[-1]


def _new_stream() -> Any:
    return _checked(_driver().cuStreamCreate(_driver().CUstream_flags.CU_STREAM_NON_BLOCKING))


class _Lane:
    """The stream, state and table that all of a process's graphs share."""

    def __init__(self) -> None:
        driver = _driver()
        self.lock, self.process = threading.RLock(), os.getpid()
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(0))))
        self.enter = partial(driver.cuCtxSetCurrent, self._context)
        _checked(self.enter())
        self.stream = _new_stream()
        self.state = _checked(driver.cuMemAlloc(_TABLE_START + 8 * MOST_SLOTS))
        self.table = int(self.state) + _TABLE_START
        self.halves = struct.unpack("<ii", struct.pack("<Q", int(self.state)))
        # MLX's stream at the latest run, and an array that is ready once that run is over.
        self.latest: tuple[mx.Stream, list[mx.array]] = mx.default_stream(mx.gpu), []
        # Whose constants the table holds, with where they lay; and the outputs of their feeds.
        self.held: object = None
        self.constants_fed: list[mx.array] = []
        self.reset()

    def reset(self) -> None:
        """Wait for both streams, and leave the state as it is between two runs."""
        driver, self.held = _driver(), None
        mx.synchronize()
        _checked(driver.cuMemsetD32Async(self.state, _IDLE, 1, self.stream))
        _checked(driver.cuStreamSynchronize(self.stream))

    def take(self) -> mx.Stream:
        """Begin a run. Only on one and the same of MLX's streams do runs follow one another."""
        _checked(self.enter())
        if (stream := mx.default_stream(mx.gpu)) != self.latest[0]:
            mx.eval(self.latest[1])
        return stream

    def start(self, graph: Any) -> None:
        """Submit a graph, to run once the feeds have."""
        driver = _driver()
        equal = driver.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_EQ
        _checked(driver.cuStreamWaitValue32(self.stream, self.state, _FED, equal))
        _checked(driver.cuGraphLaunch(graph, self.stream))
        _checked(driver.cuStreamWriteValue32(self.stream, self.state, _DONE, 0))

    def release(self, graph: Any, constants: object) -> None:
        """Destroy a graph. Its constants are let go only once it cannot be running."""
        if os.getpid() == self.process:
            self.enter()
            _driver().cuStreamSynchronize(self.stream)
            _driver().cuGraphExecDestroy(graph)


_first_lane = cache(_Lane)
_creating = threading.Lock()


def _lane() -> _Lane:
    with _creating:
        return _first_lane()


def _launcher(kernel: cuda.Kernel, outputs: Any, *scalars: int) -> Callable[..., list[mx.array]]:
    """Give a function that launches one thread over `inputs=`. It is called at every step."""
    shapes, dtypes = zip(*outputs, strict=True)
    arguments = kernel.arguments(Launch(kernel, [], scalars, shapes, list(dtypes), (1, 1)))
    return partial(mx.fast.precompiled_cuda_kernel, **{**arguments, "init_value": None})


def _feed(
    backend: Backend,
    first: int,
    inputs: int,
    outputs: Any,
    starts: bool = False,
    views: bool = True,
) -> Callable[..., list[mx.array]]:
    """Give a feed that fills the table from slot `first` on, with its inputs and its outputs."""
    count = inputs + len(outputs)
    counts = {f"HAS_{1 << bit}": count >> bit & 1 for bit in range(_FEED_POINTERS.bit_length())}
    kernel = cuda.build(backend, "cuda/graph_feed.cu", counts, 1, views=views)
    return _launcher(kernel, outputs, *_lane().halves, first, int(starts))


def _parts(count: int, most: int) -> list[slice]:
    return [slice(start, min(start + most, count)) for start in range(0, count, most)]


def are_dense(backend: Backend, arrays: Sequence[mx.array]) -> list[bool]:
    """Say of each array whether MLX hands it to a kernel as it is, and not as a copy."""
    lane, dense = _lane(), list[bool]()
    with lane.lock:
        lane.take()
        lane.held = None
        for part in _parts(len(arrays), _FEED_POINTERS - 1):
            some = list(arrays[part])
            feeds = (
                _feed(backend, _FEED_POINTERS * v, len(some), [_TOKEN], views=v)
                for v in (False, True)
            )
            mx.eval([feed(inputs=some) for feed in feeds])
            table = (ctypes.c_uint64 * (2 * _FEED_POINTERS))()
            _checked(_driver().cuMemcpyDtoH(table, lane.table, ctypes.sizeof(table)))
            dense += [table[at] == table[_FEED_POINTERS + at] for at in range(len(some))]
    return dense


class Executable:
    """A stretch as a function from its inputs to its results, which it starts at once."""

    def __init__(self, backend: Backend, stretch: Stretch, watch: Watch) -> None:
        self._lane, self._constants = _lane(), list(stretch.constants)
        self._name, self._places = object(), watch(self._constants)
        # Each feed's own outputs take slots too, so the table's slots are not the stretch's.
        slots: list[int] = []
        self._feeds: tuple[list[Any], list[Any]] = [], []
        used = 0
        for feeds, arrays in zip(self._feeds, (len(self._constants), stretch.inputs), strict=True):
            for part in _parts(arrays, _FEED_POINTERS - 1):
                count = part.stop - part.start
                feeds.append((_feed(backend, used, count, [_TOKEN]), part))
                slots += range(used, used + count)
                used += count + 1
        # MLX lists a launch's inputs anew for each of its outputs, so those come from other feeds.
        self._makers, before = [], sum(map(len, self._feeds))
        for part in _parts(len(stretch.outputs), _FEED_POINTERS - before):
            outputs, last = stretch.outputs[part], part.stop == len(stretch.outputs)
            self._makers.append(_feed(backend, used, before, outputs, starts=last))
            slots += range(used + before, used := used + before + len(outputs))
            before = 1
        if used > MOST_SLOTS:
            raise RuntimeError(f"it reads more than {MOST_SLOTS:,} arrays")
        wait = cuda.build(backend, "cuda/graph_wait.cu", {}, 1)
        self._wait = _launcher(wait, [_TOKEN], *self._lane.halves)
        self._graph = _instantiated(backend, stretch.launches, slots, self._lane)
        weakref.finalize(self, self._lane.release, self._graph, self._constants)

    def __call__(self, *inputs: mx.array) -> list[mx.array]:
        with (lane := self._lane).lock:
            stream = lane.take()
            try:
                fed, waited, results = self._around_the_graph(list(inputs))
                mx.async_eval(fed)
                lane.start(self._graph)
                # Left lazy, the wait would run beside the kernels that read the results.
                mx.async_eval(results, waited)
                lane.latest = stream, waited
            except BaseException:
                lane.reset()
                raise
        return results

    def _around_the_graph(self, inputs: list[mx.array]) -> tuple[list[mx.array], ...]:
        """Give the last feed's output, that of the wait for the graph, and the results."""
        lane = self._lane
        # A model has a thousand constants, and MLX takes 0.4 us of the host to pass each one.
        if not (self._places and lane.held == (places := (self._name, self._places.read()))):
            lane.constants_fed = [
                feed(inputs=self._constants[at])[0] for feed, at in self._feeds[0]
            ]
            lane.held = self._places and places
        fed = lane.constants_fed + [feed(inputs=inputs[at])[0] for feed, at in self._feeds[1]]
        outputs: list[mx.array] = []
        for make in self._makers:
            outputs += make(inputs=fed)
            fed = outputs[-1:]
        # MLX keeps a buffer from other uses only until the last operation that names it has run.
        waited = mx.depends(self._wait(inputs=fed), [*inputs, *outputs])
        return fed, waited, mx.depends(outputs[1:], waited)


@cache
def _function(kernel: cuda.Kernel) -> Any:
    driver = _driver()
    binary = cuda.in_graph(kernel)
    _checked(_lane().enter())
    module = _checked(driver.cuModuleLoadData(binary))
    function = _checked(driver.cuModuleGetFunction(module, b"in_graph"))
    most = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(driver.cuFuncSetAttribute(function, most, kernel.shared_bytes))
    return function


def _arguments(placed: Placed, slots: Sequence[int]) -> bytes:
    """Pack the `Arguments` of graph_entry.cuh."""
    pointers = (struct.pack("<QII", at, slots[slot], early) for slot, at, early in placed.pointers)
    scalars = (
        struct.pack("<f12x" if type(s) is float else "<i12x", s) for s in placed.launch.scalars
    )
    return b"".join((*pointers, *scalars))


def _instantiated(
    backend: Backend, launches: Sequence[Placed], slots: Sequence[int], lane: _Lane
) -> Any:
    driver = _driver()
    functions = [_function(placed.launch.kernel) for placed in launches]
    _checked(lane.enter())
    overlap = driver.CUlaunchAttribute()
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    config, hopper = driver.CUlaunchConfig(), cuda.capability(backend) >= 90
    config.attrs = [overlap]
    with ExitStack() as stack:
        stream = config.hStream = _new_stream()
        stack.callback(driver.cuStreamDestroy, stream)
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _checked(driver.cuStreamBeginCapture(stream, mode))
        for placed, function in zip(launches, functions, strict=True):
            kernel: Any = placed.launch.kernel
            packed = ctypes.create_string_buffer(_arguments(placed, slots))
            table = ctypes.c_uint64(lane.table)
            addresses = (ctypes.c_void_p * 2)(*map(ctypes.addressof, (packed, table)))
            config.gridDimX, config.gridDimY, config.gridDimZ = *placed.launch.grid, 1
            config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
            config.sharedMemBytes, config.numAttrs = kernel.shared_bytes, placed.overlaps and hopper
            _checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(addresses), 0))
        graph = _checked(driver.cuStreamEndCapture(stream))
        stack.callback(driver.cuGraphDestroy, graph)
        return _checked(driver.cuGraphInstantiate(graph, 0))
