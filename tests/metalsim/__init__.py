"""Runs Metal kernels on Linux, checking every memory access. See docs/simulator.md.

`metal_kernel` is a drop-in for `mx.fast.metal_kernel`, and `launcher` is a `Backend.launcher`:

    kernel = metal_kernel(name="twice", input_names=["x"], output_names=["y"], source=...)
    (y,) = kernel(inputs=[x], output_shapes=[x.shape], output_dtypes=[x.dtype],
                  grid=(x.size, 1, 1), threadgroup=(32, 1, 1))

The outputs are lazy, and can be compiled and exported as on a Mac. Evaluating them raises a
RuntimeError for a fault, whose message starts with one of these kinds:

    compile        Metal would refuse the source, or the simulator lacks something that it uses
    limit          over 1024 threads, 32 KB of threadgroup memory or 31 buffers
    overrun        an access outside a buffer, an array or a vector, or a write to an input
    misaligned     an access through a pointer that is not aligned for its type
    race           two threads use one byte, one writes, and no barrier orders them
    uninitialised  a read of memory that nothing wrote, or an undefined value in an output
    unwritten      an output element that no thread wrote (allowed if `init_value` is a number)
    divergence     threads at different barriers, or a matrix operation without all 32 lanes
    timeout, crash

A barrier that some threads skip, or that lacks `mem_threadgroup` where it is needed, gives a
`SimulatorWarning`. `UNAVAILABLE` is None where the simulator can run, and otherwise the reason.
"""

import mlx.core  # noqa: F401 (on a simulated Mac, this import needs the modules below whole)

from tests.metalsim.errors import SimulatorError, SimulatorWarning
from tests.metalsim.kernel import evaluated, launcher, metal_kernel
from tests.metalsim.toolchain import UNAVAILABLE

__all__ = [
    "UNAVAILABLE",
    "SimulatorError",
    "SimulatorWarning",
    "evaluated",
    "launcher",
    "metal_kernel",
]
