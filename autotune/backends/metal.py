"""Apple GPUs: who the chip is, what it allows, and how a kernel is launched on it."""

import hashlib
import platform
import re
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx

from autotune.backends import host
from autotune.backends.backend import Backend, Limits, Shape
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
_FEWEST_DEVICE_ELEMENTS = 8
# What Metal says when the watchdog, other programs' memory or another's fault stops sound work.
_MACHINE_FAULT = re.compile(
    r"impacting ?interactivity|insufficient memory|CallbackErrorOutOfMemory|InnocentVictim"
    r"|SubmissionsIgnored|unable to reach MTLCompilerService",
    re.IGNORECASE,
)
_DIAGNOSTIC = re.compile(r"(\S+?:\d+):\d+: (?:fatal )?(error|warning|note): (.*)")
_OWN_FILE = re.compile(r"metal/\S+:\d+")

# Takes the inputs, the outputs' shapes, and how many threadgroups run in each of how many layers.
Launch = Callable[[Sequence[mx.array | float], Sequence[Shape], int, int], list[mx.array]]


def detect() -> Backend:
    """This Mac's GPU."""
    info = mx.device_info(mx.gpu)
    name = str(info["device_name"])
    cache_mib = next((mib for tier, mib in _CACHE_MIB.items() if tier in name), _BASE_CACHE_MIB)
    return Backend(
        Device("metal", name, str(info["architecture"]), _core_count()),
        Environment(
            mlx=mx.__version__,
            os=host.operating_system(),
            tf32=host.tf32(),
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
    """The GPU's cores, which MLX does not tell; 0 where the registry has none, as in a VM."""
    try:
        listing = subprocess.run(_IOREG, capture_output=True, timeout=10, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0
    found = re.search(rb'"gpu-core-count"\s*=\s*(\d+)', listing)
    return int(found[1]) if found else 0


@cache
def system_build() -> str:
    """The exact system. Metal's compiler is part of it, so any update may break a kernel.

    The kernel's version names its build, and is true even where an old Python is told a false
    version of macOS.
    """
    system = platform.uname()
    return " ".join(filter(None, (platform.mac_ver()[0], _macos_build(), system.version)))


def _macos_build() -> str:
    """Such as "25C56", which an update changes even if it keeps the kernel."""
    try:
        found = re.search(rb"ProductBuildVersion</key>\s*<string>(\w+)", _VERSIONS.read_bytes())
    except OSError:
        return ""
    return found[1].decode() if found else ""


def is_machine_fault(message: str) -> bool:
    """Whether an error blames the machine's state, so that the same kernel may run next time."""
    return bool(_MACHINE_FAULT.search(message))


def error_lines(message: str) -> str:
    """A compiler's log cut down to its errors, on one line. Any other message is kept whole.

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


@dataclass(frozen=True, slots=True)
class Kernel:
    """The text of a kernel. MLX writes its signature from the names of the inputs and outputs.

    With `views`, no input is copied or repeated: the body reads their strides, and the caller gives
    each array at least 8 elements. The inputs named in `any_space` are never repeated either: the
    body takes them as `constant` pointers too, which MLX makes of arrays under 8 elements.
    """

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    header: str
    body: str
    views: bool = False
    any_space: tuple[str, ...] = ()


def declarations(types: Mapping[str, str], constants: Mapping[str, float]) -> str:
    """The block that tells a file of kernels/metal its problem and parameters."""
    lines = [f"typedef {meaning} {name};" for name, meaning in types.items()]
    for name, value in constants.items():
        literal = f"{value!r}f" if isinstance(value, float) else str(value).lower()
        lines.append(f"constant constexpr {type(value).__name__} {name} = {literal};")
    return "\n".join(["namespace autotune {", *lines, "} // namespace autotune\n"])


def launcher(
    backend: Backend, kernel: Kernel, threads: int, dtype: mx.Dtype | tuple[mx.Dtype, ...]
) -> Launch:
    """A function that launches `kernel` lazily in groups of `threads`, with outputs of `dtype`.

    In the kernel every array is a `device` pointer and a Python number is a value.
    The group's index is the y of its position in the grid, and its layer the z.
    """
    call = _built(backend.launcher or mx.fast.metal_kernel, kernel)
    dtypes = list(dtype) if isinstance(dtype, tuple) else [dtype] * len(kernel.outputs)
    init_value = backend.init_value
    exempt = kernel.inputs if kernel.views else kernel.any_space
    fewest = [0 if name in exempt else _FEWEST_DEVICE_ELEMENTS for name in kernel.inputs]

    def launch(
        inputs: Sequence[mx.array | float], shapes: Sequence[Shape], groups: int, layers: int
    ) -> list[mx.array]:
        outputs: list[mx.array] = call(
            inputs=[
                _repeated(item) if isinstance(item, mx.array) and item.size < least else item
                for item, least in zip(inputs, fewest, strict=True)
            ],
            output_shapes=shapes,
            output_dtypes=dtypes,
            # MLX counts the grid in threads.
            grid=(threads, groups, layers),
            threadgroup=(threads, 1, 1),
            init_value=init_value,
        )
        return outputs

    return launch


def _repeated(array: mx.array) -> mx.array:
    """An array that begins with the same elements and is long enough to be a `device` pointer."""
    return mx.contiguous(mx.broadcast_to(array, (_FEWEST_DEVICE_ELEMENTS, *array.shape)))


@cache
def _built(build: Callable[..., Any], kernel: Kernel) -> Any:
    """One object for each kernel, because MLX keeps the generated source in the object."""
    digest = hashlib.sha256(repr(kernel).encode()).hexdigest()[:16]
    return build(
        name=f"{kernel.name}_{digest}",
        input_names=list(kernel.inputs),
        output_names=list(kernel.outputs),
        source=kernel.body,
        header=kernel.header,
        ensure_row_contiguous=not kernel.views,
    )
