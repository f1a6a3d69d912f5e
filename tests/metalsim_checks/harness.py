"""Runs a few lines of Metal as a kernel from `x` to `y`, with `i` as the thread's position."""

import mlx.core as mx
import pytest

from tests.metalsim import UNAVAILABLE, evaluated, metal_kernel

MARKS = [
    pytest.mark.metal,
    pytest.mark.skipif(UNAVAILABLE is not None, reason=str(UNAVAILABLE)),
    pytest.mark.filterwarnings("error::tests.metalsim.SimulatorWarning"),
]
# Put before a kernel's header, this makes the matrix units take fragments in row-major order.
OTHER_LANE_LAYOUT = "#define SIM_TENSOR_POSITION(lane, i) (8 * lane + i)\n"


def run(body, header="", x=None, threads=64, group=64, size=None, dtype=mx.float32, **keywords):
    source = f"uint i = thread_position_in_grid.x;\n{body}"
    kernel = metal_kernel("sample", ["x"], ["y"], source, header=f"{header}\n")
    (y,) = kernel(
        inputs=[mx.arange(256, dtype=mx.float32) if x is None else x],
        output_shapes=[(size or threads,)],
        output_dtypes=[dtype],
        grid=(threads, 1, 1),
        threadgroup=(group, 1, 1),
        **keywords,
    )
    return evaluated(y)
