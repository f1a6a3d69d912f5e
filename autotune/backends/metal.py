"""Detects a Mac's GPU and its limits, builds Metal kernels, and reads Metal's errors."""

import hashlib
import math
import platform
import re
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx

from autotune.backends import device, launch, sources
from autotune.backends.backend import Backend, Limits
from autotune.backends.device import Device, Environment

TYPES = {"float32": "float", "float16": "half", "bfloat16": "bfloat16_t"}
SHARED_BYTES = 32 * 1024
# An upper bound: a kernel that needs many registers is allowed fewer, and then fails at launch.
THREADS = 1024
# With a display attached, macOS kills GPU work that holds up the window server.
BATCH_SECONDS = 0.1
# The system-level cache of each tier, as on M1 and M2. Too high a guess only costs memory.
_CACHE_MIB = {"Ultra": 96, "Max": 48, "Pro": 24}
_BASE_CACHE_MIB = 16
_VERSIONS = Path("/System/Library/CoreServices/SystemVersion.plist")
_IOREG = ("/usr/sbin/ioreg", "-r", "-c", "AGXAccelerator", "-d", "1")
# MLX passes a smaller array in the `constant` address space, where a `device` pointer cannot point.
FEWEST_DEVICE_ELEMENTS = 8
# What Metal says when the watchdog, other programs' memory or another's fault stops sound work.
_MACHINE_FAULT = re.compile(
    r"impacting ?interactivity|insufficient memory|CallbackErrorOutOfMemory|InnocentVictim"
    r"|SubmissionsIgnored|unable to reach MTLCompilerService",
    re.IGNORECASE,
)
_DIAGNOSTIC = re.compile(r"(\S+?:\d+):\d+: (?:fatal )?(error|warning|note): (.*)")
_OWN_FILE = re.compile(r"metal/\S+:\d+")


def detect() -> Backend:
    """Describe this Mac's GPU."""
    info = mx.device_info(mx.gpu)
    name = str(info["device_name"])
    cache_mib = next((mib for tier, mib in _CACHE_MIB.items() if tier in name), _BASE_CACHE_MIB)
    return Backend(
        Device("metal", name, str(info["architecture"]), _core_count()),
        Environment(
            mlx=mx.__version__,
            os=device.operating_system(),
            tf32=device.tf32(),
            nax="on" if mx.metal.is_nax_available() else "off",
        ),
        Limits(
            memory_bytes=int(info["max_recommended_working_set_size"]),
            cache_bytes=cache_mib * 2**20,
            shared_bytes=SHARED_BYTES,
            threads=THREADS,
            batch_seconds=BATCH_SECONDS,
        ),
    )


def _core_count() -> int:
    """Ask the I/O registry for the GPU's cores. Return 0 where it has none, as in a VM."""
    try:
        listing = subprocess.run(_IOREG, capture_output=True, timeout=10, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0
    found = re.search(rb'"gpu-core-count"\s*=\s*(\d+)', listing)
    return int(found[1]) if found else 0


@cache
def system_build() -> str:
    """Identify the exact system. It includes Metal's compiler, so any update may break a kernel.

    The kernel's version names its build, and is true even where an old Python is told a false
    version of macOS.
    """
    system = platform.uname()
    return " ".join(filter(None, (platform.mac_ver()[0], _macos_build(), system.version)))


def _macos_build() -> str:
    """Read the build, such as "25C56", which an update changes even if it keeps the kernel."""
    try:
        found = re.search(rb"ProductBuildVersion</key>\s*<string>(\w+)", _VERSIONS.read_bytes())
    except OSError:
        return ""
    return found[1].decode() if found else ""


def is_machine_fault(message: str) -> bool:
    """Tell whether an error blames the machine, so that the same kernel may run next time."""
    return bool(_MACHINE_FAULT.search(message))


def error_lines(message: str) -> str:
    """Cut a compiler's log down to its errors, on one line. Keep any other message whole.

    Warnings about MLX's own headers come first in a log, and would fill a trial's detail.
    An error inside a system header is followed by the line of ours that led there.
    """
    errors: list[str] = []
    unplaced = False
    for place, kind, text in _DIAGNOSTIC.findall(message):
        ours = bool(_OWN_FILE.fullmatch(place))
        if kind == "error":
            errors.append(f"{place}: error: {text.strip()}")
        elif kind == "note" and unplaced and ours:
            errors[-1] += f" (from {place})"
        unplaced = not ours and (kind == "error" or (kind == "note" and unplaced))
    return "; ".join(dict.fromkeys(errors)) or " ".join(message.split())


@dataclass(frozen=True)
class Kernel(launch.Kernel):
    """A Metal kernel. MLX writes its signature from the names of the inputs and outputs.

    Every array is a `device` pointer, and the last of `inputs` name the scalars. A launch's grid
    is the y and z of a threadgroup's position.

    Attributes:
        views: The body reads the inputs' strides, and the caller gives each 8 elements or more.
        any_space: The inputs that the body also takes as `constant` pointers.
    """

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    header: str
    body: str
    views: bool
    any_space: tuple[str, ...]
    # The repr is hashed into the name that MLX sees, and so into stored digests.
    backend: Backend = field(repr=False, compare=False)
    threads: int = field(repr=False, compare=False)

    @cached_property
    def definition(self) -> dict[str, Any]:
        """The arguments of `mx.fast.metal_kernel`."""
        return {
            "name": f"{self.name}_{hashlib.sha256(repr(self).encode()).hexdigest()[:16]}",
            "input_names": list(self.inputs),
            "output_names": list(self.outputs),
            "source": self.body,
            "header": self.header,
            "ensure_row_contiguous": not self.views,
        }

    def call_arguments(self, call: launch.Launch) -> dict[str, Any]:
        """Return the arguments of the function that `mx.fast.metal_kernel` makes."""
        _, inputs, scalars, shapes, dtypes, (groups, layers) = call
        return {
            "inputs": [*inputs, *scalars],
            "output_shapes": shapes,
            "output_dtypes": dtypes,
            # MLX counts the grid in threads.
            "grid": (self.threads, groups, layers),
            "threadgroup": (self.threads, 1, 1),
            "init_value": math.nan if self.backend.poison else None,
        }

    def adapt(self, inputs: Sequence[mx.array]) -> list[mx.array]:
        """Repeat each array that is too short to be a `device` pointer."""
        if not self.views:
            for array in inputs:
                if array.size < FEWEST_DEVICE_ELEMENTS:
                    return list(map(self._as_pointer, self.inputs, inputs))
        return list(inputs)

    def _as_pointer(self, name: str, array: mx.array) -> mx.array:
        if array.size >= FEWEST_DEVICE_ELEMENTS or name in self.any_space:
            return array
        repeated = mx.broadcast_to(array, (FEWEST_DEVICE_ELEMENTS, *array.shape))
        return launch.contiguous(repeated, self.backend)

    def arguments(self, call: launch.Launch) -> dict[str, Any]:
        return self.definition | self.call_arguments(call)

    def submit(self, call: launch.Launch) -> list[mx.array]:
        return self._function(**self.call_arguments(call))

    @cached_property
    def _function(self) -> Any:
        return _function_of(self)


@cache
def _function_of(kernel: Kernel) -> Any:
    """Share one object among equal kernels, because MLX keeps the generated source in it."""
    return mx.fast.metal_kernel(**kernel.definition)


def build(
    backend: Backend,
    file: str,
    constants: str,
    body: str,
    inputs: Iterable[str],
    outputs: Iterable[str],
    threads: int,
    views: bool = False,
    any_space: tuple[str, ...] = (),
) -> Kernel:
    """Join a block of `declarations`, a file under kernels/ and a function body into a kernel.

    Metal compiles it only when an output is first evaluated.
    """
    name = f"autotune_{Path(file).stem}"
    header = constants + sources.read(file, sources.UNIT_OFFSET in constants)
    return Kernel(name, (*inputs,), (*outputs,), header, body, views, any_space, backend, threads)


def declarations(types: Mapping[str, str], constants: Mapping[str, float]) -> str:
    """Write the types and constants that tell a file of kernels/metal its problem and config."""
    lines = [f"typedef {meaning} {name};" for name, meaning in types.items()]
    for name, value in constants.items():
        literal = f"{value!r}f" if isinstance(value, float) else str(value).lower()
        lines.append(f"constant constexpr {type(value).__name__} {name} = {literal};")
    return "\n".join(["namespace autotune {", *lines, "} // namespace autotune\n"])
