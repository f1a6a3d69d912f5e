"""The drop-in for `mx.fast.metal_kernel`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from autotune.backends.launch import Launch
from tests.metalsim import buffers, toolchain
from tests.metalsim.errors import SimulatorError
from tests.metalsim.launch import launch

MAX_THREADS = 1024
MAX_BUFFERS = 31


@dataclass(frozen=True)
class Dispatch:
    """What MLX would hand to Metal. `extras` says, for each input, whether the kernel also
    takes its shape, its strides and its number of dimensions."""

    source: str
    grid: tuple[int, int, int]
    threadgroup: tuple[int, int, int]
    extras: list[tuple[bool, bool, bool]]
    row_contiguous: bool


@dataclass(frozen=True)
class Kernel:
    real: Any
    input_names: Sequence[str]
    output_names: Sequence[str]

    def __call__(
        self, *, inputs: Sequence[Any], stream: Any = None, **keywords: Any
    ) -> list[mx.array]:
        arrays = [x if isinstance(x, mx.array) else mx.array(x) for x in inputs]
        dispatch = self._trace(arrays, keywords)
        bound = []
        for name, array, extras in zip(self.input_names, arrays, dispatch.extras, strict=True):
            bound += buffers.of_input(name, array, extras, dispatch.row_contiguous)
        results = zip(
            self.output_names, keywords["output_shapes"], keywords["output_dtypes"], strict=True
        )
        outputs = [buffers.Output.of(*result, keywords.get("init_value")) for result in results]
        bound += [output.buffer for output in outputs]
        _check_limits(dispatch, len(bound))
        library = toolchain.build(dispatch.source)
        launch(library, dispatch.source, bound, dispatch.grid, dispatch.threadgroup)
        return [output.array() for output in outputs]

    def _trace(self, arrays: list[mx.array], keywords: dict[str, Any]) -> Dispatch:
        """Without Metal, MLX generates a kernel's source only while it exports a function."""
        records: list[dict[str, Any]] = []
        stand_ins = [mx.zeros(array.shape, array.dtype) for array in arrays]
        mx.export_function(
            records.append,
            lambda _, *inputs: self.real(inputs=list(inputs), **keywords),
            mx.zeros(1),  # An export needs an argument, and a kernel does not.
            *stand_ins,
        )
        (state,) = (r["arguments"] for r in records if r.get("name") == "CustomKernel")
        return Dispatch(state[1], tuple(state[3:6]), tuple(state[6:9]), state[9], state[10])


def metal_kernel(
    name: str,
    input_names: Sequence[str],
    output_names: Sequence[str],
    source: str,
    *options: Any,
    **keywords: Any,
) -> Kernel:
    """Takes the arguments of `mx.fast.metal_kernel`, and returns a kernel that is simulated."""
    real = mx.fast.metal_kernel(name, input_names, output_names, source, *options, **keywords)
    return Kernel(real, input_names, output_names)


def launcher(launch: Launch) -> list[mx.array]:
    """Simulate one of the product's launches. This is the simulator's `Backend.launcher`."""
    return metal_kernel(**launch.kernel.definition)(**launch.kernel.call_arguments(launch))


def _check_limits(dispatch: Dispatch, buffer_count: int) -> None:
    threads = math.prod(dispatch.threadgroup)
    if min(dispatch.threadgroup) < 1 or threads > MAX_THREADS:
        raise SimulatorError(
            "limit", f"threadgroup {dispatch.threadgroup} must have 1 to {MAX_THREADS} threads"
        )
    if min(dispatch.grid) < 0:
        raise SimulatorError("limit", f"grid {dispatch.grid} has a negative size")
    if buffer_count > MAX_BUFFERS:
        raise SimulatorError("limit", f"{buffer_count} buffers exceed {MAX_BUFFERS}")
