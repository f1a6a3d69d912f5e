"""Detects an NVIDIA card and its limits, and builds CUDA kernels that MLX can launch."""

import ctypes
import hashlib
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from autotune.backends import device, launch, nvrtc, shared_buffer, sources
from autotune.backends.backend import Backend, Limits
from autotune.backends.device import Device, Environment

# Values of the driver's CUdevice_attribute.
_THREADS, _MULTIPROCESSORS, _L2_BYTES, _SHARED_BYTES_OPT_IN = 1, 16, 38, 97


def detect() -> Backend:
    info = mx.device_info(mx.gpu)
    # MLX has loaded the driver already; importing cuda-bindings would slow every start-up.
    driver = ctypes.CDLL("libcuda.so.1")

    def query(function: str, *arguments: int) -> int:
        value = ctypes.c_int()
        if status := getattr(driver, function)(ctypes.byref(value), *arguments):
            raise RuntimeError(f"the CUDA driver's {function} failed with error {status}")
        return value.value

    driver.cuInit(0)
    card = query("cuDeviceGet", 0)
    threads, cores, cache, shared = (
        query("cuDeviceGetAttribute", attribute, card)
        for attribute in (_THREADS, _MULTIPROCESSORS, _L2_BYTES, _SHARED_BYTES_OPT_IN)
    )
    return Backend(
        Device("cuda", str(info["device_name"]), str(info["architecture"]), cores),
        Environment(
            mlx=mx.__version__,
            os=device.operating_system(),
            driver=f"CUDA {query('cuDriverGetVersion') // 1000}",
            tf32=device.tf32(),
        ),
        Limits(int(info["total_memory"]), cache, shared, threads),
    )


def float_bits(value: float) -> int:
    """Return a float32's bits as an integer, since a kernel's constants must be integers."""
    return int.from_bytes(struct.pack(">f", value))


def capability(backend: Backend) -> int:
    """Return the compute capability, as 90 for Hopper."""
    return int(backend.device.architecture.removeprefix("sm_"))


@dataclass(frozen=True)
class Kernel(launch.Kernel):
    """A CUDA kernel. Its parameters are its inputs, then its outputs, then its scalars.

    Attributes:
        binary: Machine code, or for a simulated back end the source itself.
        read_early: The inputs that it reads before it calls `wait_for_inputs`, if it calls that.
    """

    backend: Backend
    name: str
    source: str
    binary: bytes
    threads: int
    shared_bytes: int
    views: bool
    read_early: Sequence[int] = ()

    def adapt(self, inputs: Sequence[mx.array]) -> list[mx.array]:
        return list(inputs) if self.views else shared_buffer.as_inputs(inputs)

    def arguments(self, call: launch.Launch) -> dict[str, Any]:
        _, inputs, scalars, shapes, dtypes, blocks = call
        return {
            "name": self.name,
            "compiled_source": self.binary,
            "inputs": inputs,
            "output_shapes": shapes,
            "output_dtypes": dtypes,
            # MLX refuses a float that float32 cannot hold exactly.
            "scalars": [ctypes.c_float(s).value if type(s) is float else s for s in scalars],
            # MLX counts the grid in threads.
            "grid": (blocks[0] * self.threads, blocks[1], 1),
            "threadgroup": (self.threads, 1, 1),
            "shared_memory": self.shared_bytes,
            "init_value": math.nan if self.backend.poison else None,
            # Kernels get no strides, so a wrongly assumed layout must cost a copy.
            "ensure_row_contiguous": not self.views,
        }

    def submit(self, call: launch.Launch) -> list[mx.array]:
        return mx.fast.precompiled_cuda_kernel(**self.arguments(call))


def build(
    backend: Backend,
    file: str,
    constants: Mapping[str, int],
    threads: int,
    shared_bytes: int = 0,
    views: bool = False,
) -> Kernel:
    """Compile a file under kernels/ with these constants, which can only be integers."""
    named = {**constants, "SHARED_BYTES": shared_bytes}
    text = "".join(f"#define {name} {value:d}\n" for name, value in named.items())
    # The options decide the machine code too, so they belong in what is hashed.
    text += f"// {' '.join(nvrtc.OPTIONS)}\n{sources.read(file, sources.UNIT_OFFSET in named)}"
    # MLX finds a loaded kernel by its name, so the name must tell every variant apart.
    stem = file.rpartition("/")[2].partition(".")[0]
    name = f"autotune_{stem}_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    text = f"#define KERNEL_NAME {name}\n{text}"
    return Kernel(backend, name, text, _compiled(backend, text), threads, shared_bytes, views)


def in_graph(kernel: Kernel) -> bytes:
    """Compile a kernel with the entry point that it has in a CUDA graph, which is `in_graph`."""
    defines = f"#define GRAPH_THREADS {kernel.threads}\n"
    defines += f"#define WAITS_ITSELF {bool(kernel.read_early):d}\n"
    return _compiled(kernel.backend, defines + kernel.source + sources.read("cuda/graph_entry.cuh"))


def _compiled(backend: Backend, text: str) -> bytes:
    # Hopper's own instructions need the target that ends in "a".
    target = "sm_90a" if capability(backend) == 90 else backend.device.architecture
    driver = backend.environment.driver
    return text.encode() if backend.simulated else nvrtc.cubin(text, target, driver)
